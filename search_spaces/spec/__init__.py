"""The Pydantic schema of a space and of a trial, and the files that they name."""
