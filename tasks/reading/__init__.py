"""The files that a space names: how a study keeps them, and how they become examples."""
