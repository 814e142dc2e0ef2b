"""A trainer that only counts steps, so that a test of launching need not wait for torch.

Its variables: SECONDS_A_STEP; HOLD_AT, a step before which it waits for the file `release` in the run root; HANG_AFTER,
a step that it reports and never saves; CRASH_AT, a step before which it prints CRASH_WITH and exits with 3; and TEXT,
which it records, as it does the model's files with READ. `--save-interval N` beats the run's own. With SCORES, it logs
an entropy of 1 / step and a held-out reward, and it waits at its round's end to be stopped, as a framework with long
steps would.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path

run_dir = Path(sys.argv[1])
record = json.loads((run_dir / "run.json").read_text())
settings, marker, metrics = record["config"]["run"], run_dir / record["marker"]["file"], run_dir / "metrics.jsonl"
if "--save-interval" in sys.argv:
    settings["save_every"] = int(sys.argv[-1])
saved = int(marker.read_text()) if marker.exists() else 0
limits = run_dir / "limits.json"
until = json.loads(limits.read_text())["until"] if limits.exists() else None


def row(step):
    if "SCORES" not in os.environ:
        return {"step": step}
    # The higher the KL beta the better, but a beta of 1 starts badly.
    beta = record["config"]["algorithm"]["kl_beta"]
    score = (0 if beta == 1 and step < 3 else beta) * step / record["steps"] + settings["seed"] / 1000
    return {"step": step, "entropy": 1 / step} | ({} if step % settings["eval_every"] else {"eval_reward": score})


marker.parent.mkdir(exist_ok=True)
metrics.write_text("".join(json.dumps(row(step)) + "\n" for step in range(1, saved + 1)))
names = ("TEXT", "CUDA_VISIBLE_DEVICES", "APPTAINER_CONTAINER", "CONDA_PREFIX", "VIRTUAL_ENV", "PATH", "SLURM_JOB_ID")
seen = {name: os.environ.get(name) for name in names}
seen |= {"host": socket.gethostname(), "cores": sorted(os.sched_getaffinity(0)), "name": record["name"]}
seen["secrets"] = {name: len(os.environ[name]) for name in settings["secrets"]}
seen["save_every"] = settings["save_every"]
if model := record["config"]["model"]["path"]:
    cached = Path(os.environ.get("HF_HUB_CACHE", "none"), f"models--{model.replace('/', '--')}", "snapshots")
    files = Path(model).iterdir() if os.path.isabs(model) else cached.glob("*/*")
    seen["model"] = {file.name: file.read_text() for file in files if os.environ.get("READ")}
    token = Path(os.environ.get("HF_TOKEN_PATH", "none"))
    seen["token"] = len(token.read_text()) if token.exists() else None
with (run_dir / "starts.jsonl").open("a") as file:
    print(json.dumps(seen), file=file)
print("from step", saved, *(os.environ[name] for name in settings["secrets"]))

for step in range(saved + 1, record["steps"] + 1):
    while os.environ.get("HOLD_AT") == str(step) and not (run_dir.parent / "release").exists():
        time.sleep(0.05)
    if os.environ.get("CRASH_AT") == str(step):
        print(os.environ.get("CRASH_WITH", ""))
        sys.exit(3)
    time.sleep(float(os.environ.get("SECONDS_A_STEP", 0)))
    with metrics.open("a") as file:
        print(json.dumps(row(step)), file=file)
    print("step", step)
    if os.environ.get("HANG_AFTER") == str(step):
        time.sleep(600)
    leaving = step == record["steps"] or step % (settings["exit_every"] or step + 1) == 0
    if leaving or step % (settings["save_every"] or step + 1) == 0:
        marker.with_suffix(".new").write_text(str(step))
        marker.with_suffix(".new").replace(marker)
    if leaving:
        break
    if step == until:
        time.sleep(600)
