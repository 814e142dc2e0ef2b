"""Stands in for slime's train.py: it reads the rows, calls the hooks and logs as slime 0.3.1 does.

The "model" answers 7 to everything, in 2, 6, 7 and 12 tokens by turns. It starts at FROM_ROLLOUT, and leaves what it
saw in seen.json.
"""

import argparse
import asyncio
import copy
import importlib
import itertools
import json
import os
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

parser = argparse.ArgumentParser(allow_abbrev=False)
for name in ("num-rollout", "eval-interval", "rollout-batch-size", "n-samples-per-prompt", "num-steps-per-rollout"):
    parser.add_argument(f"--{name}", type=int)
for name in ("prompt-data", "input-key", "label-key", "custom-rm-path", "custom-eval-rollout-log-function-path"):
    parser.add_argument(f"--{name}")
for name in ("group-rm", "rollout-skip-special-tokens", "skip-eval-before-train"):
    parser.add_argument(f"--{name}", action="store_true")
parser.add_argument("--eval-prompt-data", nargs=2)
args, _ = parser.parse_known_args()
seen = {"prompts": [], "rewards": []}
lengths = itertools.cycle([2, 6, 7, 12])


def load_function(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def read(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def generate(row):
    seen["prompts"].append(row[args.input_key])
    return SimpleNamespace(
        label=row[args.label_key],
        metadata=copy.deepcopy(row.get("metadata") or {}),
        response="7" if args.rollout_skip_special_tokens else "7<|im_end|>",
        response_length=next(lengths),
    )


async def grade(samples, *, together=False):
    reward = load_function(args.custom_rm_path)
    return await (reward(args, samples) if together else asyncio.gather(*(reward(args, each) for each in samples)))


def log(kind, number, values):
    print(f"\x1b[36m(Actor pid=41, ip=10.0.0.2)\x1b[0m [2026-01-01 00:00:00] model.py:918 - {kind} {number}: {values}")


def evaluate(rollout_id):
    name, path = args.eval_prompt_data
    rewards = asyncio.run(grade([generate(row) for row in read(path)]))
    if not load_function(args.custom_eval_rollout_log_function_path)(
        rollout_id, args, {name: {"rewards": rewards}}, {}
    ):
        log("eval", rollout_id, {f"eval/{name}": fmean(rewards)})


rows = read(args.prompt_data)
if args.num_rollout == 0 and args.eval_interval is not None:
    evaluate(0)
for rollout_id in range(int(os.environ.get("FROM_ROLLOUT", 0)), args.num_rollout):
    if args.eval_interval and rollout_id == 0 and not args.skip_eval_before_train:
        evaluate(rollout_id)
    batch = (rows[(rollout_id * args.rollout_batch_size + at) % len(rows)] for at in range(args.rollout_batch_size))
    samples = [generate(row) for row in batch for _ in range(args.n_samples_per_prompt)]
    seen["rewards"].append(rewards := asyncio.run(grade(samples, together=args.group_rm)))
    raw = fmean(sample.metadata.get("raw_reward", reward) for sample, reward in zip(samples, rewards, strict=True))
    tokens = fmean(sample.response_length for sample in samples)
    log("rollout", rollout_id, {"rollout/rewards": 0.0, "rollout/raw_reward": raw, "rollout/response_lengths": tokens})
    for update in range(rollout_id * args.num_steps_per_rollout, (rollout_id + 1) * args.num_steps_per_rollout):
        log("step", update, {"train/loss": -update, "train/pg_loss": 9.0, "train/step": update})
    if args.eval_interval and (rollout_id + 1) % args.eval_interval == 0:
        evaluate(rollout_id)
Path("seen.json").write_text(json.dumps(seen))
