"""Any table of inputs and targets. `words` and `subwords` are the two ways to turn a row into tokens."""
