"""Stands for a framework's entry point."""

import argparse
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--rollouts")
args, rest = parser.parse_known_args()
print(" ".join(rest).upper())
Path("saved_step").write_text(args.rollouts)
