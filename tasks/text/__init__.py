"""Next-token prediction on any text."""
