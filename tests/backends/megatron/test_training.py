"""What only the real train_rl.py can show, beyond what all trainers share in tests/training."""

import json
import re
import signal
from pathlib import Path

import pytest

from rlrun.runtime.metrics import read_rows
from rlrun.runtime.state import read_state
from tests.helpers import alive, wait_until, write
from tests.launch.cluster import own_processes
from tests.launch.conftest import cluster, marked_processes, slurm  # noqa: F401
from tests.training import megatron, task

pytestmark = [pytest.mark.heavy, pytest.mark.slow]


@pytest.fixture
def settings(monkeypatch):
    on_this_rig = megatron.overrides()
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    task.write_model()
    tokens = Path("weights/tokenizer_config.json")
    tokens.write_text(json.dumps(json.loads(tokens.read_text()) | {"pad_token": "<unk>"}))  # Its id is 0.
    task.write_problems(["1 2", "3 4", "5 6", "7 8", "1 2 3 4 5 6 7 8 9 1 2 3 4 5 6 7 8 9"])
    write("reward.py", "def score(response, answer): return response.count('7')")
    return [*task.SETTINGS, *on_this_rig, "hardware=1gpu", "algorithm.minibatches=1", "run.eval_every=null"]


def test_two_runs_on_one_node_share_a_conversion_and_no_port_and_save_when_every_process_is_signalled(settings, slurm):  # noqa: F811
    endless = ("run.steps=9999", "run.save_every=9999", "launcher=slurm", "launcher.sbatch.nodelist=n1")
    folders = [Path(run["dir"]) for run in slurm.submit("-m", *settings, *endless, "run.seed=1,2")]

    def has_ended(folder):
        return read_state(folder).reason

    wait_until(lambda: all(map(read_rows, folders)) or any(map(has_ended, folders)), 1500, every=0.5)
    assert not any(map(has_ended, folders))
    sockets = megatron.listening(slurm, "n1")
    assert {address for address, _ in sockets} == {"127.0.0.1"}
    assert not {port for _, port in sockets} & {8294, 29500, 41521, 65535}
    logs = [(folder / "logs/attempt-001.log").read_text() for folder in folders]
    assert sum("Converting the weights" in log for log in logs) == 1
    assert all("1 of the 5 prompts in train.jsonl have more than 5 tokens" in log for log in logs)
    servers = {re.search(r"Running on http://127.0.0.1:(\d+)", log)[1] for log in logs}
    assert len(servers) == 2
    assert servers <= {str(port) for _, port in sockets}

    # As SLURM does at a preemption.
    nodes = [process for process in own_processes("--under-srun") if "--" in process.cmdline()]
    for process in [one for node in nodes for one in (node, *node.children(recursive=True))]:
        process.send_signal(signal.SIGTERM)
    wait_until(lambda: not alive(nodes), 600)
    assert slurm.rlrun("cancel", *(folder.name for folder in folders)).status == 0
    for folder in folders:
        assert "exiting program after receiving SIGTERM" in (folder / "logs/attempt-001.log").read_text()
        assert int((folder / "checkpoints/latest_checkpointed_iteration.txt").read_text()) > 0


def test_a_checkpoint_of_another_model_is_not_trained(settings, slurm, monkeypatch):  # noqa: F811
    """Under the strictness of NVIDIA's script, Megatron would train a random output layer, and exit with 0."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    lenient = (*settings, "launcher=local", "run.steps=1", "native.megatron.dist-ckpt-strictness=log_unexpected")

    def train(*overrides):
        result = slurm.rlrun("train", *lenient, *overrides, "--json", host="n1")
        (run,) = result.json["runs"]
        return result.status, Path(run["dir"]), Path(run["dir"], "logs/attempt-001.log").read_text()

    status, tied, log = train("hardware.gpus_per_node=2", "model.parallel.tensor=2", "rollout.max_response_tokens=7")
    assert status == 0, log
    assert read_rows(tied)[0]["logprob_gap"] < 0.02
    config = Path("weights/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": False}))
    status, _, log = train(f"model.megatron_checkpoint={tied}/checkpoints")
    assert (status, "is not of model.architecture: it lacks output_layer.weight." in log) == (1, True)
