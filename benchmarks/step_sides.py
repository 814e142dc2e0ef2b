"""One side of step.py, on one thread. It takes a step for each line that it reads, and answers with a line of JSON.

python benchmarks/step_sides.py {rlrun,profile,trl} RUN_DIR SETTINGS_AS_JSON
"""

import contextlib
import json
import sys
import time
from collections import Counter
from pathlib import Path

import torch

from rlrun.embedded.trainer import Trainer
from rlrun.embedded.trie import Trie
from rlrun.store.folder import RunFolder

MATMULS = {"aten::mm", "aten::addmm", "aten::addmm_"}


def answer(figures):
    # `getrusage` would count the parent's peak too.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    print(json.dumps(figures | {"gib": int(status["VmHWM"].split()[0]) / 2**20}), file=sys.__stdout__, flush=True)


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
    model, run = trainer.policy.model, trainer.run
    head = model.get_output_embeddings().weight.numel()
    layers = model.model.layers.named_parameters()
    body = sum(weight.numel() for name, weight in layers if weight.ndim == 2 and "lora_" not in name)
    trie = Trie()
    predicting = {node for sample in samples for node in trie.add(sample.inputs)[len(sample.prompt) - 1 :]}
    # Sampling, the forward pass and the activations' gradients; then the weights' gradients, and the reference.
    passes = 3 + (not run.model.lora.rank) + run.algorithm.uses_reference
    return 2 * passes * (body * len(trie) + head * len(predicting))


def rlrun(run_dir):
    trainer, rollouts = Trainer(RunFolder(run_dir)), []
    learn = trainer.learner.learn
    trainer.learner.learn = lambda samples, lr: rollouts.append(samples) or learn(samples, lr)
    dtype = torch.bfloat16 if trainer.policy.low_precision else torch.float32
    for step, _ in enumerate(sys.stdin, 1):
        start = time.process_time()
        trainer.train_step(step)
        seconds = time.process_time() - start
        answer({"seconds": seconds, "floor": least_flops(trainer, rollouts.pop()) / flops_a_second(dtype)})
    trainer.grader.close()


def profile(run_dir):
    """Report the seconds of sampling and of learning, and how many of them are in matmuls with weights."""
    trainer, seconds = Trainer(RunFolder(run_dir)), Counter()

    def profiled(name, work):
        def run(*arguments):
            with torch.profiler.profile() as profiler:
                start = time.perf_counter()
                result = work(*arguments)
                seconds[name] += time.perf_counter() - start
            matmuls = (event for event in profiler.key_averages() if event.key in MATMULS)
            seconds[f"{name}'s matmuls"] += sum(event.self_cpu_time_total for event in matmuls) / 1e6
            return result

        return run

    trainer.policy.generate = profiled("sampling", trainer.policy.generate)
    trainer.learner.learn = profiled("learning", trainer.learner.learn)
    for step, _ in enumerate(sys.stdin, 1):
        seconds.clear()
        trainer.train_step(step)
        answer({"parts": seconds})
    trainer.grader.close()


def trl(run_dir, **settings):
    from trl_peer import Peer

    def take_turn(_):
        nonlocal start
        answer({"seconds": time.process_time() - start})
        is_over = not sys.stdin.readline()
        start = time.process_time()
        return is_over

    peer = Peer(run_dir, **settings)
    sys.stdin.readline()
    start = time.process_time()
    peer.train(take_turn)


if __name__ == "__main__":
    side, folder, given = sys.argv[1:]
    torch.set_num_threads(1)
    with contextlib.redirect_stdout(sys.stderr):
        {"rlrun": rlrun, "profile": profile, "trl": trl}[side](Path(folder), **json.loads(given))
