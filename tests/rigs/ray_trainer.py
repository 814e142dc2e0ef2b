"""Stands in for verl's main_ppo: it puts an actor on each node of the Ray that it finds, and records what they see.

With HOLD it then waits for the file `release` in the run root. With CRASH it raises.
"""

import json
import os
import resource
import socket
import sys
import time
from pathlib import Path

import ray

settings = dict(word.lstrip("+").split("=", 1) for word in sys.argv[1:])
nodes, gpus = int(settings["trainer.nnodes"]), int(settings["trainer.n_gpus_per_node"])
run_dir = Path.cwd()
ray.init(runtime_env={"env_vars": {"OF_THE_FRAMEWORK": "kept"}})


@ray.remote(num_gpus=gpus)
class Worker:
    def look(self):
        print("the secret is", os.environ.get("PLANTED"))
        names = ("TEXT", "OF_THE_FRAMEWORK", "ROCR_VISIBLE_DEVICES", "VIRTUAL_ENV", "no_proxy", "NO_PROXY")
        seen = {name: os.environ.get(name) for name in names}
        seen["files"] = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return seen | {"host": socket.gethostname(), "secret": len(os.environ.get("PLANTED", "")), "pid": os.getpid()}


workers = [Worker.remote() for _ in range(nodes)]
seen = {"actors": ray.get([worker.look.remote() for worker in workers]), "args": sys.argv[1:]}
seen |= {"gpus": ray.cluster_resources()["GPU"], "address": ray.get_runtime_context().gcs_address}
(run_dir / "seen.new").write_text(json.dumps(seen))
(run_dir / "seen.new").replace(run_dir / "seen.json")
while os.environ.get("HOLD") and not (run_dir.parent / "release").exists():
    time.sleep(0.1)
if os.environ.get("CRASH"):
    import a_module_that_is_missing  # noqa: F401
assert ray.get([worker.look.remote() for worker in workers]) == seen["actors"]
(run_dir / "checkpoints").mkdir(exist_ok=True)
(run_dir / "checkpoints" / "latest_checkpointed_iteration.txt").write_text(settings["trainer.total_training_steps"])
