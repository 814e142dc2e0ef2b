"""From `train` to `metrics.jsonl`, through SLURM, a real Ray on two nodes and SkyRL's driver loop."""

from pathlib import Path

import pytest

from rlrun.runtime.metrics import read_rows
from tests.backends.test_skyrl_loop import CURRENT, CUSTOM, IN_PROCESS, REWARD, SMALL, write_problems
from tests.helpers import RIGS, typed, write
from tests.launch.cluster import variables
from tests.launch.test_private_ray import LIGHT
from tests.rigs.skyrl_client import ask


@pytest.mark.slow
@pytest.mark.usefixtures("quiet_ray")
def test_the_reward_reaches_a_worker_on_another_node(slurm, tmp_path):
    ask(CURRENT, tokenizer=str(tmp_path / "weights"))
    for name in ("config.json", "model.safetensors"):
        write(f"weights/{name}", "{}")
    write_problems("train.jsonl", ["ab", "cd"])
    write_problems("eval.jsonl", ["ij"])
    write("reward.py", REWARD)
    settings = [*SMALL, *CUSTOM, *IN_PROCESS[CURRENT], "model.path=weights", "hardware.nodes=2", "run.steps=3", LIGHT]
    settings += [typed("backend.entrypoint", str(RIGS / "skyrl_on_ray.py")), "launcher=slurm"]
    settings += variables(PYTHONPATH=RIGS, HF_HUB_OFFLINE=1)
    # The rig's Ray is the minimal one, which has no metrics port for SkyRL to read.
    settings += ["native.skyrl.generator.inference_engine.enable_ray_prometheus_stats=false"]
    settings += ["native.skyrl.trainer.enable_ray_gpu_monitor=false"]
    result = slurm.rlrun("train", *settings, "--wait", "--json")
    (run,) = result.json["runs"]
    log = slurm.rlrun("logs", run["id"]).out
    assert result.status == 0, (run["findings"], log)
    assert "trained on n2, without rlrun" in log
    rows = read_rows(Path(run["dir"]))
    assert [row["reward"] for row in rows[1:]] == pytest.approx([1.5 * 2.5 / 7] * 3, rel=1e-12)
    assert rows[0] == {"step": 0, "eval_reward": 5 / 7}
