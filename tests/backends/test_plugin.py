import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, TINY, untimed_rows

EXAMPLE = ROOT / "docs" / "examples" / "rlrun-shout"


def install(package):
    command = ["pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--target", "site", package]
    subprocess.run([sys.executable, "-m", *command], check=True)


def rlrun(*arguments):
    path = os.pathsep.join(filter(None, [str(Path("site").absolute()), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "rlrun", *arguments, "--json"]
    return json.loads(subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True).stdout)


@pytest.mark.heavy
def test_a_backend_from_another_package_is_listed_checked_and_run():
    install(EXAMPLE)
    assert "shout" in rlrun("list", "backend")["backend"]
    (refused,) = rlrun("train", *TINY, "backend=shout", "algorithm.kl_beta=0.1")["runs"]
    assert refused["findings"][0]["code"] == "unsupported"
    (run,) = rlrun("train", *TINY, "backend=shout", "native.shout.loud=true")["runs"]
    assert (run["state"], run["step"]) == ("done", 100)
    log = Path(run["dir"], "logs", "attempt-001.log").read_text()
    assert log == "--SAMPLES 8 --PROMPTS 16 --UPDATES 2 --NEW-TOKENS 1 --RATE 0.001 --BETA2 0.99 --LOUD\n"


def test_the_manual_is_enough_to_report_metrics():
    example = Path(shutil.copytree(EXAMPLE, "example"), "rlrun_shout")
    snippet = re.search(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)[1]
    source = (example / "backend.py").read_text()
    source = source.replace('    title = "Shout"', '    title = "Shout"\n    writes_metrics = True')
    (example / "backend.py").write_text(snippet + source.replace("marker=", "metrics=metrics, marker="))
    records = [{"step": 1, "train/score": 0.5}, {"step": 2, "train/score": 0.75, "eval/a": 0.25, "eval/b": 0.75}]
    lines = "".join(f"{json.dumps(record)}\n" for record in records)
    with (example / "trainer.py").open("a") as trainer:
        trainer.write(f"Path('trainer.jsonl').write_text({lines!r})\n")
    install(example.parent.absolute())

    (run,) = rlrun("train", *TINY, "backend=shout", "run.steps=2")["runs"]
    assert run["state"] == "done"
    assert untimed_rows(Path(run["dir"])) == [
        {"step": 1, "reward": 0.5},
        {"step": 2, "reward": 0.75, "eval_reward": 0.5},
    ]
