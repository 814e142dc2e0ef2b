"""Runs as jobs on a Ray cluster that is already up."""
