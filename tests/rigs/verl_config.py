"""Composes verl's Hydra config without importing verl."""

import functools
import os
import pickle
from pathlib import Path

from hydra import compose, initialize_config_dir
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

RIG = Path(__file__).parents[2] / ".rigs" / "verl"
SOURCE = Path(__file__).parents[2] / "src" / "rlrun"
ADAPTER, SHARED_ADAPTER = (SOURCE / "backends" / name / "adapter" for name in ("verl", "native"))
VERSIONS = ("0.9.1", "0.4.1")


def folder_of(version):
    """The folder that holds a release's package."""
    return (RIG if version in VERSIONS else RIG.with_name("verl-releases")).absolute() / version


def variables(version):
    return {
        "PYTHONPATH": os.pathsep.join(map(str, [folder_of(version), RIG / "packages", ADAPTER, SHARED_ADAPTER])),
        "PYTHONDONTWRITEBYTECODE": "",  # The rig is installed uncompiled, as little of it is imported.
        "VERL_PLATFORM": "nvidia",
        "OMP_NUM_THREADS": "1",
    }


def composed(version, args):
    name = next((arg.partition("=")[2] for arg in args if arg.startswith("--config-name=")), "ppo_trainer")
    with initialize_config_dir(str(folder_of(version) / "verl" / "trainer" / "config"), version_base=None):
        return compose(name, overrides=[arg for arg in args if not arg.startswith("--")])


@functools.cache
def _defaults(version, groups):
    return pickle.dumps(composed(version, list(groups)))


def composed_quickly(version, args):
    """The same, in a fraction of the time: the files are read once, and only Hydra's last step is repeated."""
    groups = tuple(arg for arg in args if arg.startswith(("model_engine=", "hydra.", "--")))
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
