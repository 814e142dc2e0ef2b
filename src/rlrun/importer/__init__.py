"""From a launch script to an experiment. The script is read, and never run."""
