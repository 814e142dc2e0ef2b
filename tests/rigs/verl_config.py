"""Composes verl's Hydra config without importing verl.

As a program, it records the keys of each config that rlrun speaks: python tests/rigs/verl_config.py FOLDER
"""

import functools
import pickle
import sys
from pathlib import Path

from hydra import compose, initialize_config_dir
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

RIG = Path(__file__).parents[2] / ".rigs" / "verl"
CONFIGS = {
    "0.9.1-fsdp": ("0.9.1", []),
    "0.9.1-megatron": ("0.9.1", ["model_engine=megatron"]),
    "0.4.1-fsdp": ("0.4.1", []),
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


def key_listing(name):
    sections = {}
    for key in resolved(composed(*CONFIGS[name])):
        section, _, leaf = key.rpartition(".")
        if section and leaf != "_target_":
            sections.setdefault(section, []).append(leaf)
    lines = [f"{section}. {' '.join(names)}\n" for section, names in sections.items()]
    return "".join(
        ["# The keys of verl's config, a section to a line. tests/rigs/verl_config.py writes this.\n", *lines]
    )


if __name__ == "__main__":
    for name in CONFIGS:
        Path(sys.argv[1], f"{name}.txt").write_text(key_listing(name))
