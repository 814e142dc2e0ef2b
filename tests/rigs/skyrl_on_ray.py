"""SkyRL's entry point for a real Ray with no GPUs. The trainer runs on another node than this script."""

import sys

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.utils import initialize_ray, validate_cfg


@ray.remote(num_cpus=1)
def train(config):
    import importlib.util
    import socket

    import skyrl_gpus
    from skyrl.train.entrypoints.main_base import BasePPOExp

    skyrl_gpus.install_current()
    BasePPOExp(config).run()
    return socket.gethostname(), importlib.util.find_spec("rlrun") is not None


if __name__ == "__main__":
    config = SkyRLTrainConfig.from_cli_overrides(sys.argv[1:])
    validate_cfg(config)
    initialize_ray(config)
    here = ray.get_runtime_context().get_node_id()
    (other,) = (node["NodeID"] for node in ray.nodes() if node["NodeID"] != here)
    elsewhere = NodeAffinitySchedulingStrategy(other, soft=False)
    host, has_rlrun = ray.get(train.options(scheduling_strategy=elsewhere).remote(config))
    print(f"trained on {host}, {'with' if has_rlrun else 'without'} rlrun")
