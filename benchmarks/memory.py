"""The embedded trainer's peak memory, beside the plan's estimate of it, and the time of a step.

python benchmarks/memory.py [SHAPE ...] [KEY=VALUE ...]

With `hardware=1x1h100` or the like, the memory is the GPU's.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from rlrun.plan.planner import Request, plan_one
from rlrun.runtime.metrics import last_row
from rlrun.store.freeze import freeze

FULL = "model.lora.rank=0 optim.lr=1e-6"
STORIES = (
    "env=custom env.train_data={root}/stories.jsonl env.reward={root}/reward.py:reward env.held_out=2 "
    "algorithm.prompts_per_step=2 algorithm.group_size=4 algorithm.minibatches=1"
)
LONG_RESPONSES = f"{STORIES} rollout.max_response_tokens=160"
MANY_RESPONSES = f"{STORIES} rollout.max_response_tokens=256 algorithm.prompts_per_step=4 algorithm.group_size=64"
LONG_PROMPTS = f"{STORIES.replace('stories', 'documents')} rollout.max_response_tokens=8"
GPT2 = "model=hf model.path=distilbert/distilgpt2"
WIDE = "model=tiny " + " ".join(
    f"model.architecture.{size}" for size in ("layers=4", "hidden_size=1024", "ffn_hidden_size=4096", "head_dim=256")
)
SHAPES = {
    "lora": "",
    "lora-large-batch": "algorithm.prompts_per_step=64",
    "full": FULL,
    "full-kl": f"{FULL} algorithm.kl_beta=0.01",
    "lora-long-responses": LONG_RESPONSES,
    "lora-many-responses": MANY_RESPONSES,
    "full-many-responses": f"{MANY_RESPONSES} {FULL}",
    "lora-long-prompts": LONG_PROMPTS,
    "lora-recompute": f"{LONG_RESPONSES} model.recompute=true",
    "lora-padded-entropy": f"{LONG_RESPONSES} native.embedded.share_prefixes=false algorithm.entropy_bonus=0.01",
    "gpt2-lora": f"{GPT2} {LONG_PROMPTS}",
    "gpt2-recompute": f"{GPT2} {LONG_PROMPTS} model.recompute=true",
    "gpt2-full": f"{GPT2} {STORIES} rollout.max_response_tokens=48 {FULL}",
    "tiny": "model=tiny",
    "wide": f"{WIDE} {STORIES} rollout.max_response_tokens=4",
}

# A child starts with its parent's peak, so a small process stands between this one and the trainer.
WATCH = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""
# torch keeps what it has reserved, so the GPU's use at the end is its peak, with CUDA's own context.
WATCH_GPU = """
import runpy, sys, torch
sys.argv = ["", sys.argv[-1]]
runpy.run_module("rlrun.embedded", run_name="__main__")
free, total = torch.cuda.mem_get_info()
print(total - free)
"""


def write_env(root):
    """Write prompts whose responses run to their limit, and a reward that tells any two responses apart."""
    stories = [f"Write a very long story, in ten chapters, about {n} sailors." for n in range(2, 10)]
    diary = "On day {} the ship left the harbour early, and the crew mended the sails until the wind rose. "
    documents = ["".join(diary.format(n * day) for day in range(1, 36)) + "What happened?" for n in range(2, 10)]
    for name, prompts in (("stories", stories), ("documents", documents)):
        rows = (json.dumps({"prompt": prompt, "answer": "-"}) + "\n" for prompt in prompts)
        Path(root, f"{name}.jsonl").write_text("".join(rows))
    Path(root, "reward.py").write_text("def reward(response, answer):\n    return sum(response.encode()) % 97\n")


def measure(shape, root, *others):
    """Return the estimated and the measured peak, in GiB. Step 2 is the first that has Adam's state throughout."""
    write_env(root)
    overrides = [word.format(root=root) for word in SHAPES[shape].split()]
    request = Request(overrides=[*overrides, *others, "run.steps=2", f"run.root={root}"])
    planned = plan_one(request)
    freeze(planned.job, fresh=False)
    watch = WATCH_GPU if planned.job.run.hardware.gpus else WATCH
    trainer = subprocess.run([sys.executable, "-c", watch, *planned.job.command.argv], capture_output=True, text=True)
    if trainer.returncode:
        sys.exit(trainer.stderr)
    # The first plan had no estimate if the model was still to be downloaded.
    memory = plan_one(request).memory
    estimated = max(memory.training_bytes, memory.generating_bytes) if watch is WATCH_GPU else memory.host_bytes
    return estimated / 2**30, int(trainer.stdout) / 2**30


if __name__ == "__main__":
    given = [word for word in sys.argv[1:] if "=" in word]
    on_cpu = [shape for shape in SHAPES if "many" not in shape]
    for shape in [word for word in sys.argv[1:] if word not in given] or on_cpu:
        with tempfile.TemporaryDirectory() as root:
            estimated, measured = measure(shape, root, *given)
            seconds = last_row(next(Path(root).glob("*/metrics.jsonl")).parent)["seconds"]
        error = estimated / measured - 1
        print(f"{shape:24} estimated {estimated:.2f} GiB, measured {measured:.2f} ({error:+.0%}); {seconds:.1f} s")
