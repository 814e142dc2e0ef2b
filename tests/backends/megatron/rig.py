"""The real megatron-core's validators, and random runs to put before them."""

import json
import subprocess
import sys

from rlrun.backends.megatron.versions import V0_21_0
from rlrun.backends.native.table import parse_entries
from rlrun.config.overrides import format_value
from tests.helpers import RIGS, ROOT, require_rig

MEGATRON = ROOT / ".rigs" / "megatron"
NEEDING_GPU_PACKAGES = {
    *("overlap-dispatch-backward-with-experts-wgrad", "rotary-interleaved", "qk-clip", "log-max-attention-logit"),
    *("moe-single-grouped-weight", "moe-single-grouped-bias", "moe-permute-fusion", "enable-msc"),
    "use-precision-aware-optimizer",
}
"""Switches that the rig refuses only for lack of Transformer Engine or another package."""

KEYS = {
    "env": ["dapo", "gsm8k"],
    "hardware": ["1x8h100", "2x8h100", "4x8h100", "6x8h100", "8x8h100"],
    "model.parallel.tensor": [1, 2, 3, 4, 8, 16],
    "model.parallel.pipeline": [1, 2, 4],
    "model.parallel.context": [1, 2, 3],
    "model.parallel.expert": [1, 2, 8],
    "model.recompute": [True, False],
    "algorithm.group_size": [2, 5, 8, 24],
    "algorithm.prompts_per_step": [3, 16, 48],
    "algorithm.minibatches": [1, 2, 3, 4],
    "algorithm.passes": [1, 2, 3],
    "algorithm.kl_beta": [0, 1e-5],
    "algorithm.loss_aggregation": ["token_mean", "sequence_mean"],
    "rollout.max_total_tokens": [4096, 8191, 12000],
    "rollout.max_response_tokens": [1000, 4096],
    "algorithm.clamp_eps_lower": [0.1, 1],
    "algorithm.entropy_bonus": [0.001],
    "algorithm.tis_cap": [2, 1.5],
    "algorithm.dynamic_sampling": [True],
    "rollout.temperature": [0.6],
    "rollout.engine_gpus": [2, 4, 8],
    "rollout.partial": [True],
    "rollout.asynchronous": [True],
    "optim.weight_decay": [0, 0.05],
    "optim.adam_beta1": [0.8],
    "optim.adam_eps": [1e-15],
    "run.seed": [1, 77],
    "rollout.top_p": [0.9, 1],
    "optim.schedule": ["constant", "linear", "cosine"],
    "optim.warmup_steps": [0, 7, 400],
    "optim.grad_clip": [None, 0.5],
    "optim.micro_batch_size": [None, 1, 2],
    "optim.offload": [True, False],
    "run.steps": [1, 33, 1000],
    "run.save_every": [None, 7, 16],
    "run.exit_every": [None, 5],
    "run.eval_every": [None, 3],
    "run.keep_every": [None, 10],
    "run.keep_checkpoints": [None, 1, 3],
}

FLAGS = {
    **{name: [False] for name in ("bf16", "sequence-parallel", "use-distributed-optimizer", "cuda-graph-impl")},
    **{name: [True, False] for name in ("overlap-param-gather", "overlap-grad-reduce", "async-save")},
    **{name: [True] for name in ("fp16", "tp-comm-overlap", "fp8-param-gather", "first-last-layers-bf16")},
    **{name: [True] for name in ("rl-use-sequence-packing", "rl-training-cuda-graphs", "use-persistent-ckpt-worker")},
    **{name: [True] for name in ("account-for-loss-in-pipeline-split", "rl-offload-optimizer-during-inference")},
    "fp8-format": ["hybrid", "e5m2"],
    "fp8-recipe": ["tensorwise", "delayed"],
    "recompute-granularity": ["selective", "full"],
    "recompute-num-layers": [1],
    "expert-tensor-parallel-size": [1, 2, 3],
    "decoder-first-pipeline-num-layers": [2, 4, 7],
    "decoder-last-pipeline-num-layers": [2, 12],
    "num-layers-per-virtual-pipeline-stage": [1, 2, 5],
    "num-virtual-stages-per-pipeline-rank": [2, 3],
    "rl-generation-lag": [-2, 0, 1.5],
    "rl-max-inflight-requests": [0, 8, 100_000],
    "rl-submission-granularity": ["R", "G", "B"],
    "rl-consumption-granularity": ["G", "B"],
    "rl-inference-pipeline-model-parallel-size": [1, 2, 3],
    "rl-kv-cache-management-mode": ["persist", "offload", "recompute"],
    "inference-dynamic-batching-num-cuda-graphs": [0, 4, -1],
    "min-lr": [1e-8, 1],
    "lr-decay-iters": [1, 5000],
    "eval-global-batch-size": [3],
    "log-memory-interval": [15, 20],
    "optimizer": ["adam", "sgd"],
    "exp-avg-dtype": ["fp32", "bf16"],
    "ckpt-format": ["torch", "torch_dist", "torch_dcp", "zar"],
    "attention-backend": ["fused", "local"],
    "cpu-offloading-num-layers": [0, 2],
    "log-interval": [5, "often"],
    "data-path": ["/data"],
    "sequence-paralel": [True],
}


def random_overrides(rng, models):
    # The two models with rules of their own come up more often.
    model = rng.choice(rng.choice([models, ["nemotron5_56b", "qwen3_30b_a3b"]]))
    overrides = [f"{key}={format_value(rng.choice(KEYS[key]))}" for key in rng.sample(list(KEYS), rng.randint(2, 9))]
    names = rng.sample(list(FLAGS), rng.randint(0, 2))
    overrides += [f"native.megatron.{name}={format_value(rng.choice(FLAGS[name]))}" for name in names]
    return [
        f"model={model}",
        "backend=megatron",
        "hardware.gpu_memory_gib=null",
        *overrides,
    ]  # No search for what fits.


def require_megatron():
    require_rig((MEGATRON / "megatron").is_dir(), "megatron-core is not installed: run `make rigs`")


def megatron(jobs, extra=(), rig="megatron_parser.py"):
    """A verdict on each job, from one process."""
    require_megatron()
    cases = [
        {
            "args": [*one.command.args, *extra],
            "variables": one.command.variables,
            "world_size": one.run.hardware.gpus,
            "folder": one.run.model.path,
        }
        for one in jobs
    ]
    command = [sys.executable, RIGS / rig, MEGATRON]
    result = subprocess.run(command, input=json.dumps(cases), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def flags_of_the_package():
    """The recorded flags, without those that only train_rl.py adds."""
    return parse_entries((V0_21_0.keys_folder / "0.21.0.txt").read_text().partition("\n#\n")[0])
