"""One launch from start to end: its options, its plan, the checks before it, and the run."""
