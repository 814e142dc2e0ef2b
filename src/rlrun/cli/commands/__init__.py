"""One module a command, each with `parser()` and `run(arguments)`, which returns the exit status."""
