"""One module a command, each with `run(arguments)`, which returns the exit status."""
