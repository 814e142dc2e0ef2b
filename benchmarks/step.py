"""A step of the embedded trainer beside one of TRL's GRPOTrainer: CPU seconds on one thread, and peak memory.

python benchmarks/step.py [CASE ...] [--search | --profile] [--fp32]

It needs `make peers`. --search times TRL at each setting that the best were chosen from, and
--profile shows where rlrun's time goes. Both sides use bf16 if the processor has it, unless --fp32 is given.
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from rlrun.backends.embedded import options
from rlrun.plan.planner import Request, plan_one
from rlrun.store.freeze import freeze

WORK = (
    "env=custom env.train_data={root}/sums.jsonl env.reward={root}/reward.py env.held_out=1 run.root={root} "
    "algorithm.prompts_per_step=4 algorithm.group_size=8 algorithm.minibatches=1"
)
MODELS = {"lora": "optim.lr=1e-6", "full": "model.lora.rank=0 optim.lr=1e-6"}
VARIANTS = {
    "": "rollout.max_response_tokens=16",
    "-128": "rollout.max_response_tokens=128",
    "-kl": "rollout.max_response_tokens=16 algorithm.kl_beta=0.04",
}
CASES = {model + variant: f"{MODELS[model]} {VARIANTS[variant]}" for variant in VARIANTS for model in MODELS}
TIMED_STEPS = 3
BEST = {"attention": "eager", "micro_batch": 16}
SEARCH = [{"attention": kind, "micro_batch": size} for kind in ("eager", "sdpa") for size in (4, 8, 16, 32)]


def write_env(root):
    """Write prompts of 58 tokens, and a reward that leaves no group without an advantage."""
    rng = random.Random(0)
    story = "{} keeps {} {} and is given {} more. How many is that? Explain first, and end with the number."
    with Path(root, "sums.jsonl").open("w") as file:
        for _ in range(65):
            name, things = rng.choice(["Ben", "Jane", "Max", "Rose"]), rng.choice(["pens", "eggs", "maps", "cups"])
            had, given = rng.randint(10, 99), rng.randint(10, 99)
            print(json.dumps({"prompt": story.format(name, had, things, given), "answer": had + given}), file=file)
    Path(root, "reward.py").write_text("import random\n\ndef score(response, answer):\n    return random.random()\n")


def frozen(case, root, fp32):
    write_env(root)
    overrides = [word.format(root=root) for word in f"{WORK} {CASES[case]}".split()]
    if fp32:
        overrides.append("native.embedded.precision=fp32")
    job = plan_one(Request(overrides=overrides)).job
    freeze(job, fresh=False)
    return job


def take_turns(job, *sides, steps=TIMED_STEPS):
    """Step the sides in turn, and return each one's figures. A warm-up step, which makes Adam's state, is left out."""

    def start(name, settings):
        command = [sys.executable, Path(__file__).with_name("step_sides.py"), name, job.directory, json.dumps(settings)]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)

    def step(process):
        print(file=process.stdin, flush=True)
        if not (line := process.stdout.readline()):
            sys.exit(Path(log.name).read_text())
        return json.loads(line)

    with (job.directory / "sides.log").open("w") as log, contextlib.ExitStack() as stack:
        processes = [stack.enter_context(start(*side)) for side in sides]
        _, *rounds = ([step(process) for process in processes] for _ in range(1 + steps))
    return list(zip(*rounds, strict=True))


def seconds(steps):
    return statistics.median(step["seconds"] for step in steps)


def summary(steps):
    return f"{seconds(steps):.1f} s, {steps[-1]['gib']:.1f} GiB"


def compare(case, job, low_precision):
    ours, theirs = take_turns(job, ("rlrun", {}), ("trl", {"bf16": low_precision, **BEST}))
    share = statistics.median(step["floor"] / step["seconds"] for step in ours)
    ratio = seconds(theirs) / seconds(ours)
    print(f"{case:9} TRL {summary(theirs)}; rlrun {summary(ours)}; {ratio:.1f} times faster; {share:.0%} of the floor")


def search(case, job, low_precision):
    for settings in SEARCH:
        (steps,) = take_turns(job, ("trl", {"bf16": low_precision, **settings}), steps=1)
        print(f"{case:9} TRL {summary(steps)} with {settings}")


def profile(case, job, _):
    ((*_, last),) = take_turns(job, ("profile", {}))
    print(f"{case:9}", "; ".join(f"{name} {seconds:.1f} s" for name, seconds in last["parts"].items()))


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    for action in (search, profile):
        parser.add_argument(f"--{action.__name__}", dest="action", action="store_const", const=action, default=compare)
    parser.add_argument("--fp32", action="store_true")
    arguments = parser.parse_args()
    if not set(arguments.cases) <= set(CASES):
        parser.error(f"the cases are {', '.join(CASES)}")
    sys.stdout.reconfigure(line_buffering=True)
    for case in arguments.cases:
        with tempfile.TemporaryDirectory() as root:
            job = frozen(case, root, arguments.fp32)
            arguments.action(case, job, options.uses_bf16(job.run))


if __name__ == "__main__":
    main()
