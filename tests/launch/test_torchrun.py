import json
from pathlib import Path

import pytest

from rlrun.config.overrides import format_value
from tests.helpers import AWKWARD, HEADLINE
from tests.launch.cluster import megatron_site

pytestmark = pytest.mark.heavy


def test_each_rank_gets_the_plan_and_the_run_restarts_until_its_end(train, monkeypatch):
    checkout = megatron_site()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    small = [
        "hardware.nodes=1",
        "hardware.gpus_per_node=2",
        "model.parallel.tensor=2",
        "algorithm.minibatches=4",
        "run.steps=20",
    ]
    result = train(*HEADLINE, *small, f"backend.variables.NOTE={format_value(AWKWARD)}", "--json")
    (run,) = result.json["runs"]
    assert (result.status, run["state"], run["step"]) == (0, "done", 20)
    folder = Path(run["dir"])
    assert len(list(folder.glob("logs/*.log"))) == 2
    for rank in (0, 1):
        seen = json.loads((folder / "checkpoints" / f"rank{rank}.json").read_text())
        variables = {"WORLD_SIZE": "2", "UB_TIMEOUT": "720", "NOTE": AWKWARD}
        assert (seen["args"], seen["variables"], seen["cwd"]) == (run["args"], variables, str(checkout))
    assert not list(Path().rglob("pwned"))
