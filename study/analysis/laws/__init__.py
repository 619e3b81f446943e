"""Scaling laws. `forms` has the formulas and `fitting` fits one to runs, which come from a table or from a study."""
