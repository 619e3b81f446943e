"""Scoring a network: its answers to a slice, their measures, and the shortcuts beside them."""
