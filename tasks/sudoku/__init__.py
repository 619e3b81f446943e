"""Sudoku of size 4, 6 or 9."""
