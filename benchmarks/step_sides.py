"""One side of step.py, on one thread. It takes a step for each line of JSON that it reads, and answers with another.

python benchmarks/step_sides.py {rlrun,trl} RUN_DIR SETTINGS_AS_JSON

A line has `lengths`: for each turn, the tokens that each sample is to draw, the last of which becomes the end token.
"""

import contextlib
import dataclasses
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rlrun.store.folder import RunFolder

ANSWERS = os.fdopen(os.dup(1), "w", buffering=1)


def cpu_seconds():
    """Count this process and those under it, such as an env's."""
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(child.cpu_times()[:4]) for child in children)


def answer(figures):
    # `getrusage` would count the parent's peak too.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    others = sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True))
    print(json.dumps(figures | {"gib": int(status["VmHWM"].split()[0]) / 2**20 + others / 2**30}), file=ANSWERS)


def flops_a_second(dtype):
    """Measure the best rate of some large square matmuls."""
    size, times = 1536, []
    matrix = torch.randn(size, size, dtype=dtype)
    for _ in range(10):
        start = time.process_time()
        matrix @ matrix
        times.append(time.process_time() - start)
    return 2 * size**3 / min(times)


def least_flops(trainer, samples):
    """Count two FLOPs for each weight and distinct prefix, in each pass. Attention and the adapters count as free."""
    from rlrun.embedded.trie import Trie

    model, run = trainer.policy.model, trainer.run
    head = model.get_output_embeddings().weight.numel()
    layers = model.model.layers.named_parameters()
    body = sum(weight.numel() for name, weight in layers if weight.ndim == 2 and "lora_" not in name)
    trie = Trie()
    paths = [trie.add(sample.inputs) for sample in samples]
    predicting = {path[at] for sample, path in zip(samples, paths, strict=True) for at in sample.predicting}
    # Sampling, the forward pass and the activations' gradients; then the weights' gradients, and the reference.
    passes = 3 + (not run.model.lora.rank) + run.algorithm.uses_reference
    return 2 * passes * (body * len(trie) + head * len(predicting))


class OperatorSeconds(TorchDispatchMode):
    """Adds up the time in each of torch's operators. torch's profiler would keep millions of events."""

    def __init__(self):
        super().__init__()
        self.seconds = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        start = time.thread_time()
        result = operator(*args, **kwargs or {})
        self.seconds[operator.overloadpacket.__name__] += time.thread_time() - start
        return result


def rlrun(run_dir):
    from rlrun.embedded.trainer import Trainer

    trainer, samples = Trainer(RunFolder(run_dir)), []
    policy, generate, learn = trainer.policy, trainer.policy.generate, trainer.learner.learn

    def scripted_generate(batch, sampler, memories=()):
        # A stop rule, and not `max_tokens`, so that the sampler cannot know the lengths beforehand.
        ends = {id(sample.response): next(lengths) for sample in batch}
        rule = {"stop_tokens": frozenset(), "has_stop_text": lambda response: len(response) >= ends[id(response)]}
        start = time.process_time()
        with watchers["sampling"]:
            generate(batch, dataclasses.replace(sampler, **rule), memories)
        figures["sampling"] += time.process_time() - start
        for sample in batch:
            sample.response[-1] = trainer.tokenizer.eos_token_id

    def watched_learn(rollout, lr):
        samples[:] = rollout
        with watchers["learning"]:
            return learn(rollout, lr)

    policy.generate, trainer.learner.learn = scripted_generate, watched_learn
    for step, request in enumerate(map(json.loads, sys.stdin), 1):
        lengths = (length for turn in request["lengths"] for length in turn)
        watcher = OperatorSeconds if request.get("profile") else contextlib.nullcontext
        watchers, figures = {"sampling": watcher(), "learning": watcher()}, {"sampling": 0}
        start = cpu_seconds()
        trainer.train_step(step)
        figures["seconds"] = cpu_seconds() - start
        figures["trained"] = sum(len(sample.response) for sample in samples)
        figures["tokens"] = sum(len(sample.inputs) + 1 for sample in samples)
        rate = flops_a_second(torch.bfloat16 if policy.low_precision else torch.float32)
        figures["floor"] = least_flops(trainer, samples) / rate
        if request.get("profile"):
            figures["operators"] = {part: one.seconds for part, one in watchers.items()}
        answer(figures)
    trainer.grader.close()
    if trainer.player:
        trainer.player.close()


def trl(run_dir, **settings):
    from trl_scripted import ScriptedPeer

    def begin_step():
        nonlocal start
        if line := sys.stdin.readline():
            peer.follow(**json.loads(line))
            start = cpu_seconds()
        return bool(line)

    def after_step(_):
        answer({"seconds": cpu_seconds() - start, **peer.figures})
        return not begin_step()

    peer, start = ScriptedPeer(run_dir, **settings), None
    begin_step()
    peer.train(after_step)


if __name__ == "__main__":
    side, folder, given = sys.argv[1:]
    torch.set_num_threads(1)
    os.dup2(2, 1)  # What the libraries print goes to the log.
    {"rlrun": rlrun, "trl": trl}[side](Path(folder), **json.loads(given))
