"""Faster ways to run the reference networks. `choice` picks among them, and none of them is ever needed."""
