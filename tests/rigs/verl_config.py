"""Composes verl's Hydra config without importing verl.

As a program, it records the keys of each config that rlrun speaks:

    python tests/rigs/verl_config.py FOLDER
"""

import functools
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

from hydra import compose, initialize_config_dir
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

RIG = Path(__file__).parents[2] / ".rigs" / "verl"
SOURCE = Path(__file__).parents[2] / "src" / "rlrun"
ADAPTER = SOURCE / "backends" / "verl" / "adapter"
VERSIONS = ("0.9.1", "0.4.1")


def variables(version):
    return {
        "PYTHONPATH": os.pathsep.join(map(str, [RIG / version, RIG / "packages", ADAPTER])),
        "PYTHONDONTWRITEBYTECODE": "",  # The rig is installed uncompiled, as little of it is imported.
        "VERL_PLATFORM": "nvidia",
        "OMP_NUM_THREADS": "1",
    }


def composed(version, args):
    with initialize_config_dir(str(RIG.absolute() / version / "verl" / "trainer" / "config"), version_base=None):
        return compose("ppo_trainer", overrides=args)


@functools.cache
def _defaults(version, groups):
    return pickle.dumps(composed(version, list(groups)))


def composed_quickly(version, args):
    """The same, in a fraction of the time: the files are read once, and only Hydra's last step is repeated."""
    groups = tuple(arg for arg in args if arg.startswith(("model_engine=", "hydra.")))
    config = pickle.loads(_defaults(version, groups))
    overrides = OverridesParser.create().parse_overrides([arg for arg in args if arg not in groups])
    ConfigLoaderImpl._apply_overrides_to_config(overrides, config)
    return config


def flattened(tree, prefix=""):
    flat = {}
    for name, value in tree.items():
        flat |= flattened(value, f"{prefix}{name}.") if value and isinstance(value, dict) else {prefix + name: value}
    return flat


def resolved(config):
    return flattened(OmegaConf.to_container(config, resolve=True))


def described(version):
    """What `rlrun doctor` reads from this version."""
    program = "import json, rlrun_verl_inspector as it; print(json.dumps(it.describe({})))"
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | variables(version))
    return json.loads(output.splitlines()[-1])


if __name__ == "__main__":
    from rlrun.backends.native.table import format_entries

    for version in VERSIONS:
        for engine, entries in described(version)["tables"].items():
            Path(sys.argv[1], f"{version}-{engine}.txt").write_text(format_entries(entries))
