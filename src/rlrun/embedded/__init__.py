"""The torch trainer. It reads a frozen run folder: `python -m rlrun.embedded RUN_DIR`."""
