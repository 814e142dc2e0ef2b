"""The headline, shrunk, with the real train_rl.py and the real SLURM on two nodes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from rlrun.backends.megatron import translate
from rlrun.runtime.metrics import read_rows
from rlrun.store.folder import RunFolder
from tests.helpers import HEADLINE, RIGS, wait_until
from tests.training import megatron

pytestmark = pytest.mark.heavy

ARCHITECTURE = {"layers": 4, "layer_pattern": "'M*-M'", "hidden_size": 64, "ffn_hidden_size": 128, "vocab_size": 1280}
ARCHITECTURE |= {"attention_heads": 4, "kv_heads": 2, "head_dim": 16, "mamba_state_dim": 16}
CONFIG = {"hybrid_override_pattern": "M*-M", "hidden_size": 64, "intermediate_size": 128, "vocab_size": 1280}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "ssm_state_size": 16}
CONFIG |= {"mamba_num_heads": 16, "mamba_head_dim": 8}
SHRUNK = (
    *(f"model.architecture.{name}={size}" for name, size in ARCHITECTURE.items()),
    *("native.megatron.mamba-head-dim=8", "hardware.gpus_per_node=1", "model.parallel.tensor=1"),
    *("algorithm.prompts_per_step=2", "algorithm.group_size=8", "rollout.max_total_tokens=192"),
    *("run.steps=4", "run.exit_every=2", "run.eval_every=4", "native.megatron.rl-prompts-per-eval=1"),
)
STAND_INS = ("model.path=weights", "model.tokenizer=tiktoken.json", "backend.checkout=checkout")


@pytest.mark.slow
def test_the_headline_saves_exits_is_requeued_and_ends_with_each_step_once(slurm, tmp_path, monkeypatch):
    on_this_rig = [one for one in megatron.overrides() if not one.startswith("backend.checkout=")]
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    subprocess.run(
        [sys.executable, RIGS / "megatron_cpu/headline.py", megatron.checkout(), json.dumps(CONFIG)], check=True
    )

    (run,) = slurm.submit(*HEADLINE, *SHRUNK, *STAND_INS, *on_this_rig, "native.megatron.log-interval=1")
    folder = Path(run["dir"])
    wait_until(lambda: (folder / "megatron-metrics.jsonl").exists() or not slurm.queue(), 1500, every=0.5)
    addresses = {host: {address for address, _ in megatron.listening(slurm, host)} for host in ("n1", "n2")}
    wait_until(lambda: "Restarts=1" in slurm.ask("scontrol", "show", "job", run["job"]) or not slurm.queue(), 900, 1)
    was_requeued = bool(slurm.queue())
    slurm.drain(1500)

    (status,) = slurm.status()
    assert (status["state"], status["step"], was_requeued) == ("done", 4, True), slurm.rlrun("logs", run["id"]).out
    assert {host: found - {"127.0.0.1"} for host, found in addresses.items()} == {
        "n1": {"10.77.0.1"},
        "n2": {"10.77.0.2"},
    }
    logs = [log.read_text() for log in sorted(folder.glob("logs/attempt-*.log"))]
    assert [re.findall(r"iteration +(\d+)/ +4 \|", log) for log in logs] == [["1", "2"], ["3", "4"]]
    assert ["Converting the weights" in log for log in logs] == [True, False]
    buffer = translate.engine_cache(RunFolder(folder).read().run)
    assert re.search(r"usable_blocks: +(\d+)", logs[0])[1] == str(buffer.blocks(buffer.default_requests()))
    rows = read_rows(folder)
    assert [row["step"] for row in rows] == [1, 2, 3, 4]
    # The converted model tosses a coin between two answers, of which one is right.
    assert all(0 < row["reward"] < 1 and row["grad_norm"] > 0 and row["logprob_gap"] < 0.02 for row in rows), rows
    assert 0.2 < rows[-1]["eval_reward"] < 0.8
    assert [path.name for path in folder.glob("checkpoints/iter_*")] == ["iter_0000004"]

    assert slurm.rlrun("export", run["id"], "trained", host="n1").status == 0
    before, after = (load_file(f"{name}/model.safetensors") for name in ("weights", "trained"))
    assert after.keys() == before.keys()
    # Adam moves a weight by about the rate of 1e-6 in a step, and bf16 may round that to its next number.
    assert all(after[name].allclose(before[name], rtol=2**-7, atol=1e-5) for name in before)
    assert not all(after[name].equal(before[name]) for name in before)

    # Megatron itself would train a random last layer, or leave one out.
    for pattern, why in {"M*-M-": "it lacks decoder.layers.4.", "M*-": "the model has no decoder.layers.3."}.items():
        other = (f"model.architecture.layer_pattern='{pattern}'", f"model.architecture.layers={len(pattern)}")
        other += ("model.path=null", f"model.megatron_checkpoint={folder}/converted/weights", "hardware.nodes=1")
        result = slurm.rlrun("train", *HEADLINE, *SHRUNK, *STAND_INS, *on_this_rig, *other, "launcher=slurm", "--wait")
        assert (result.status, f"is not of model.architecture: {why}" in result.out + result.err) == (1, True), result
