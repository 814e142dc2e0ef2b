import json
import os
import subprocess
import sys
from pathlib import Path

from tests.helpers import ROOT, TINY


def test_a_backend_from_another_package_is_listed_checked_and_run():
    example = ROOT / "docs" / "examples" / "rlrun-shout"
    install = ["pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--target", "site", example]
    subprocess.run([sys.executable, "-m", *install], check=True)

    def rlrun(*arguments):
        env = os.environ | {"PYTHONPATH": str(Path("site").absolute())}
        return json.loads(
            subprocess.run([sys.executable, "-m", "rlrun", *arguments, "--json"], env=env, capture_output=True).stdout
        )

    assert "shout" in rlrun("list", "backend")["backend"]
    (refused,) = rlrun("train", *TINY, "backend=shout", "algorithm.kl_beta=0.1")["runs"]
    assert refused["findings"][0]["code"] == "unsupported"
    (run,) = rlrun("train", *TINY, "backend=shout", "native.shout.loud=true")["runs"]
    assert (run["state"], run["step"]) == ("done", 100)
    log = Path(run["dir"], "logs", "attempt-001.log").read_text()
    assert log == "--SAMPLES 8 --PROMPTS 16 --UPDATES 2 --NEW-TOKENS 1 --RATE 0.001 --BETA2 0.99 --LOUD\n"
