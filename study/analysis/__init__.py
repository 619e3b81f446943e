"""Tables, statistics, figures and the report."""
