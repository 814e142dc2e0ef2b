"""One module a command, each with `parser()` and `run(options)`, which returns the exit status."""
