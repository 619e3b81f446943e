"""A study's numbers: statistics, verdicts, multipliers, caveats and tables. Nothing here draws."""
