"""Stands in for Megatron-LM's train_rl.py, which needs GPUs. Its ranks meet over gloo, count updates, save and exit.

FAILING_RANK exits with 7 once all have met. With SECONDS_AN_UPDATE, there is time to signal it.
"""

import argparse
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--save", type=Path)
parser.add_argument("--train-iters", type=int)
parser.add_argument("--exit-interval", type=int)
parser.add_argument("--exit-signal-handler", action="store_true")
args, _ = parser.parse_known_args()
signalled = torch.zeros(1)
if args.exit_signal_handler:
    signal.signal(signal.SIGTERM, lambda *_: signalled.fill_(1))

args.save.mkdir(exist_ok=True)
tracker = args.save / "latest_checkpointed_iteration.txt"
done = int(tracker.read_text()) if tracker.exists() else 0
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), torch.tensor([dist.get_rank()])
dist.all_reduce(ranks)
seen = {
    "args": sys.argv[1:],
    "variables": {name: os.environ.get(name) for name in ("WORLD_SIZE", "UB_TIMEOUT", "NOTE")},
}
seen |= {"cwd": os.getcwd(), "host": socket.gethostname(), "sum_of_ranks": int(ranks)}
(args.save / f"rank{rank}.json").write_text(json.dumps(seen))
if os.environ.get("FAILING_RANK") == str(rank):
    os._exit(7)

while done < args.train_iters:
    if rank == 0:
        with (args.save.parent / "megatron-metrics.jsonl").open("a") as file:
            print(json.dumps({"step": done + 1, "mean_reward": 0.5}), file=file)
    time.sleep(float(os.environ.get("SECONDS_AN_UPDATE", 0)))
    done, anyone_signalled = done + 1, signalled.clone()
    dist.all_reduce(anyone_signalled)
    if anyone_signalled or done % args.exit_interval == 0:
        break
if rank == 0:
    tracker.write_text(str(done))
dist.barrier()
dist.destroy_process_group()
