"""Checks that a space can run, and judges an edit of a stored one."""
