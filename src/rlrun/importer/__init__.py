"""Import a launch script as an experiment. The script is read, and never run."""
