"""From a file and flags to a space, with the line of each value."""
