"""A step of the embedded trainer beside one of TRL's GRPOTrainer: CPU seconds on one thread, and peak memory.

python benchmarks/step.py [CASE ...] [--steps N] [--peer {trl,vllm}] [--search | --profile] [--fp32]

It needs `make peers`. The peer is the faster of TRL alone and TRL with vLLM, unless --peer names one. --search times
TRL at each setting that the best were chosen from, and --profile shows where rlrun's time goes. All sides use bf16 if
the processor has it, unless --fp32 is given.
"""

import argparse
import contextlib
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import trl_vllm

from rlrun.backends.embedded import options
from rlrun.plan.planner import Request, plan_one
from rlrun.store.freeze import freeze


class Work(NamedTuple):
    """The range of a turn's tokens, the number of turns, and the overrides that go with them."""

    shortest: int
    longest: int
    turns: int = 1
    overrides: str = "env.reward={env}:score"


HERE = Path(__file__).resolve().parent
SAMPLES = 32
COMMON = (
    "env=custom env.train_data={root}/sums.jsonl env.held_out=1 run.root={root} optim.lr=1e-6 "
    "algorithm.prompts_per_step=4 algorithm.group_size=8 algorithm.minibatches=1"
)
MODELS = {"lora": "", "full": "model.lora.rank=0"}
WORK = {
    "": Work(16, 16),
    "-kl": Work(16, 16, overrides="env.reward={env}:score algorithm.kl_beta=0.04"),
    "-128": Work(16, 128),
    "-512": Work(64, 512),
    "-turns": Work(8, 48, turns=4, overrides="env.interaction={env}:Doubter rollout.max_turns=4"),
}
CASES = {model + variant: (MODELS[model], WORK[variant]) for variant in WORK for model in MODELS}
PEERS = {"trl": "TRL", "vllm": "TRL with vLLM"}
# TRL's fastest attention and micro-batch in bf16, alone and with vLLM. It sorts a step's samples by length and pads
# each micro-batch only to its own longest, so long and uneven samples are fastest a few at a time.
SETTINGS = {
    "lora": {"trl": ("eager", 16), "vllm": ("eager", 4)},
    "full": {"trl": ("eager", 16), "vllm": ("eager", 8)},
    "lora-kl": {"trl": ("eager", 16), "vllm": ("eager", 4)},
    "full-kl": {"trl": ("eager", 16), "vllm": ("eager", 8)},
    "lora-128": {"trl": ("eager", 4), "vllm": ("eager", 2)},
    "full-128": {"trl": ("eager", 2), "vllm": ("eager", 2)},
    "lora-512": {"trl": ("eager", 1), "vllm": ("eager", 1)},
    "full-512": {"trl": ("sdpa", 1), "vllm": ("eager", 1)},
    "lora-turns": {"trl": ("eager", 2), "vllm": ("eager", 2)},
    "full-turns": {"trl": ("eager", 2), "vllm": ("eager", 2)},
}
BEST = dict(zip(("attention", "micro_batch"), SETTINGS["lora"]["trl"], strict=True))  # For race.py.
SEARCH = [(attention, micro_batch) for attention in ("eager", "sdpa") for micro_batch in (1, 2, 4, 8, 16)]
SEARCH_TOKENS = 2048
"""The most new tokens in a micro-batch that --search tries. More are slower, and take too much memory."""


def write_prompts(root):
    """Write prompts of 58 tokens."""
    rng = random.Random(0)
    story = "{} keeps {} {} and is given {} more. How many is that? Explain first, and end with the number."
    with Path(root, "sums.jsonl").open("w") as file:
        for _ in range(65):
            name, things = rng.choice(["Ben", "Jane", "Max", "Rose"]), rng.choice(["pens", "eggs", "maps", "cups"])
            had, given = rng.randint(10, 99), rng.randint(10, 99)
            print(json.dumps({"prompt": story.format(name, had, things, given), "answer": had + given}), file=file)


def frozen(case, root, fp32):
    write_prompts(root)
    model, work = CASES[case]
    words = f"{COMMON} {model} {work.overrides} rollout.max_response_tokens={work.longest}".split()
    overrides = [word.format(root=root, env=HERE / "step_env.py") for word in words]
    if fp32:
        overrides.append("native.embedded.precision=fp32")
    job = plan_one(Request(overrides=overrides)).job
    freeze(job, fresh=False)
    return job


def script(case, seed):
    """Ask for a step in which each turn's lengths are evenly spread over the case's range, and shuffled."""
    (_, work), rng = CASES[case], random.Random(seed)
    spread = [round(work.shortest + (work.longest - work.shortest) * at / (SAMPLES - 1)) for at in range(SAMPLES)]
    return {"lengths": [rng.sample(spread, SAMPLES) for _ in range(work.turns)]}


def take_turns(job, sides, requests):
    """Step the sides in turn, and return each one's figures, without a short warm-up that makes Adam's state."""

    def start(name, settings):
        python = trl_vllm.python(job.directory / "packages") if settings.get("vllm") else [sys.executable]
        command = [*python, HERE / "step_sides.py", name, job.directory, json.dumps(settings)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        process = stack.enter_context(subprocess.Popen(command, **pipes, text=True))
        step(process, {"lengths": [[2] * SAMPLES for _ in requests[0]["lengths"]], "warm_up": True})
        return process

    def step(process, request):
        print(json.dumps(request), file=process.stdin, flush=True)
        if not (line := process.stdout.readline()):
            sys.exit(Path(log.name).read_text())
        return json.loads(line)

    with (job.directory / "sides.log").open("w") as log, contextlib.ExitStack() as stack:
        processes = [start(*side) for side in sides]
        rounds = [[step(process, request) for process in processes] for request in requests]
    return list(zip(*rounds, strict=True))


def median(steps, figure="seconds"):
    return statistics.median(step[figure] for step in steps)


def summary(steps):
    return f"{median(steps):.1f} s ({median(steps, 'sampling'):.1f} sampling), {steps[-1]['gib']:.1f} GiB"


def trl_side(job, peer, attention, micro_batch):
    bf16 = options.uses_bf16(job.run)
    return "trl", {"bf16": bf16, "attention": attention, "micro_batch": micro_batch, "vllm": peer == "vllm"}


def usable_peers(job, arguments):
    peers = [arguments.peer] if arguments.peer else list(PEERS)
    if "vllm" in peers and (reason := trl_vllm.why_not(options.uses_bf16(job.run))):
        print(f"{PEERS['vllm']} is skipped: {reason}.")
        peers.remove("vllm")
    return peers or sys.exit(1)


def compare(case, job, arguments):
    peers = usable_peers(job, arguments)
    sides = [("rlrun", {}), *(trl_side(job, peer, *SETTINGS[case][peer]) for peer in peers)]
    requests = [script(case, seed) for seed in range(arguments.steps)]
    ours, *theirs = results = take_turns(job, sides, requests)
    counts = {(step["trained"], step["tokens"]) for steps in results for step in steps}
    if len(counts) > 1 or ours[0]["trained"] != sum(map(sum, requests[0]["lengths"])):
        sys.exit(f"{case}: the sides did not all follow the script. Their trained tokens, and all tokens: {counts}")
    ratio = min(map(median, theirs)) / median(ours)
    share = statistics.median(step["floor"] / step["seconds"] for step in ours)
    figures = "; ".join(f"{PEERS[peer]} {summary(steps)}" for peer, steps in zip(peers, theirs, strict=True))
    print(f"{case:10} {figures}; rlrun {summary(ours)}; {ratio:.1f} times faster; {share:.0%} of the floor")


def search(case, job, arguments):
    _, work = CASES[case]
    for peer, (attention, size) in itertools.product(usable_peers(job, arguments), SEARCH):
        if size * work.turns * work.longest <= SEARCH_TOKENS:
            (steps,) = take_turns(job, [trl_side(job, peer, attention, size)], [script(case, 0)])
            print(f"{case:10} {PEERS[peer]} {summary(steps)} with {attention} attention and micro-batches of {size}")


def profile(case, job, _):
    """Take the totals from a plain step, and each operator's share from another, which the watching slows."""
    ((plain, watched),) = take_turns(job, [("rlrun", {})], [script(case, 0), script(case, 0) | {"profile": True}])
    print(f"{case:10} rlrun {summary([plain])}; the floor is {plain['floor']:.1f} s")
    for part, total in {"sampling": plain["sampling"], "learning": plain["seconds"] - plain["sampling"]}.items():
        operators = Counter(watched["operators"][part])
        shares = (f"{name} {seconds / operators.total():.0%}" for name, seconds in operators.most_common(8))
        print(f"  {part} {total:.1f} s; of its time in operators:", ", ".join(shares))


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--steps", type=int, default=3, help="timed steps, of which the median is shown (default: 3)")
    parser.add_argument("--peer", choices=PEERS)
    for action in (search, profile):
        parser.add_argument(f"--{action.__name__}", dest="action", action="store_const", const=action, default=compare)
    parser.add_argument("--fp32", action="store_true")
    arguments = parser.parse_args()
    if not set(arguments.cases) <= set(CASES):
        parser.error(f"the cases are {', '.join(CASES)}")
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    sys.stdout.reconfigure(line_buffering=True)
    for case in arguments.cases:
        with tempfile.TemporaryDirectory() as root:
            arguments.action(case, frozen(case, root, arguments.fp32), arguments)


if __name__ == "__main__":
    main()
