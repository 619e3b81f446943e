"""Reads a file and flags into a space, and keeps the line of each value for messages."""
