"""Each version's own console logger prints a step, and the feed reads it back."""

import runpy

import numpy as np
import pytest

from tests.helpers import job, require_rig
from tests.rigs.verl_config import RIG

REPORTED = {
    "timing_s/step": 8.1,
    "training/global_step": 3,
    "critic/score/mean": 0.125,
    "critic/rewards/mean": 0.1,
    "val-aux/openai/gsm8k/reward/mean@4": np.float64(0.25),
    "val-core/aime/reward/mean@4": np.float64(0.75),
    "val-core/aime/reward/best@4/mean": 1.0,
    "val-aux/num_turns/mean": 2.0,
    "actor/kl_loss": np.float32(0.5),
    "actor/ppo_kl": 0.01,
    "actor/entropy": float("nan"),
    "actor/pg_clipfrac": 0.375,
    "actor/pg_clipfrac_lower": 0.0,
    "response_length/mean": np.int32(7),
    "actor/pg_loss": -0.25,
    "actor/loss": -0.125,
    "actor/grad_norm": 1.5,
    "actor/lr": 1e-6,
}
BOTH = {"reward": 0.125, "eval_reward": 0.5, "kl": 0.5, "clip_fraction": 0.375, "response_tokens": 7, "grad_norm": 1.5}


@pytest.mark.parametrize(("version", "more"), [("0.9.1", {"loss": -0.125, "lr": 1e-6}), ("0.4.1", {"loss": -0.25})])
def test_a_console_line_gives_the_common_names(version, more):
    require_rig((RIG / ".installed").is_file(), "verl is not installed: run `make rigs`")
    logger = runpy.run_path(str(RIG / version / "verl/utils/logger/aggregate_logger.py"))
    line = f"\x1b[36m(TaskRunner pid=287)\x1b[0m {logger['concat_dict_to_str'](REPORTED, step=3)}"
    overrides = ("model=qwen3_8b", "backend=verl", "env=native", "algorithm.kl_beta=0.1", f"backend.version={version}")
    step, row = job(*overrides).command.metrics[-1].read(line.encode())
    assert (step, str(row.pop("entropy")), row) == (3, "nan", BOTH | more)
