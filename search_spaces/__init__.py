"""The shipped spaces, and the three packages that define, load and validate a space."""
