"""What runs on compute nodes. It is copied into each run folder: standard library only, Python 3.10+."""
