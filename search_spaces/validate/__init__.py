"""Whether a space can run, and what it will cost."""
