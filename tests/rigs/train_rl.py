"""Stands in for Megatron-LM's train_rl.py, which needs GPUs: it only counts updates, saves and exits as told."""

import argparse
import json
import os
import sys
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--save", type=Path)
parser.add_argument("--train-iters", type=int)
parser.add_argument("--exit-interval", type=int)
args, _ = parser.parse_known_args()

args.save.mkdir(exist_ok=True)
seen = {"args": sys.argv[1:], "variables": {name: os.environ[name] for name in ("WORLD_SIZE", "UB_TIMEOUT", "NOTE")}}
(args.save / f"rank{os.environ['RANK']}.json").write_text(json.dumps({**seen, "cwd": os.getcwd()}))
if os.environ["RANK"] == "0":
    tracker = args.save / "latest_checkpointed_iteration.txt"
    start = int(tracker.read_text()) if tracker.exists() else 0
    tracker.write_text(str(min(start + args.exit_interval, args.train_iters)))
