"""The numbers that belong to one task."""
