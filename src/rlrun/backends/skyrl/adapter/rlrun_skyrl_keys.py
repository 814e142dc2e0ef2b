"""Reads the keys of a SkyRL tree, with their types and defaults, and what its code does. It imports none of SkyRL."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rlrun_skyrl_dataclasses import config_of
from rlrun_source_tree import HydraConfig, SourceTree, values

Table = dict[str, list[Any]]


class Package(NamedTuple):
    """One of the two packages that SkyRL has been."""

    name: str
    release: str
    """The first of its releases that rlrun has a table for."""
    engines: str
    """The folder of its training and inference engines."""

    @property
    def top(self) -> str:
        return self.name.partition(".")[0]

    @property
    def folder(self) -> str:
        return self.name.replace(".", "/")

    @property
    def entrypoint(self) -> str:
        return f"{self.name}.entrypoints.main_base"


SKYRL = Package("skyrl.train", "0.4.0", "skyrl/backends/skyrl_train")
SKYRL_TRAIN = Package("skyrl_train", "0.3.1", "skyrl_train")

_TRAINER, _VALIDATOR = "{folder}/trainer.py", "{folder}/utils/utils.py"
_WORKER, _LOSSES = "{engines}/workers/worker.py", "{engines}/utils/ppo_utils.py"
_FSDP = "{engines}/distributed/fsdp_strategy.py"
_FEATURES = {
    "fsdp1": [(r"== .fsdp2.", _FSDP)],
    "counts_logprobs_from_one": [(r"logprobs > 1", _VALIDATOR)],
    "minibatch_loss": [(r"apply_loss_reduction_to_advantages_minibatch\(", _TRAINER)],
    "schedules_by_update": [(r"policy_num_training_steps", _TRAINER)],
    "betas_for_megatron": [(r"adam_betas", "{engines}/distributed/megatron/optimizer.py")],
    "several_loggers": [(r"isinstance\(backends, str", "{folder}/utils/tracking.py")],
    "sglang": [(r"sglang", _VALIDATOR)],
    "kl_without_gradient": [(r"no_grad\(\)\s+def compute_approx_kl", _LOSSES), (r"= compute_approx_kl\(", _WORKER)],
    "unties_embeddings": [
        *((name, _FSDP) for name in (r"\.to\(.*meta", r"apply_fsdp2\(", r"fsdp2_load_full_state_dict\(")),
        *((name, _FSDP) for name in (r"class FSDPStrategy\b", r"def load_checkpoint\(")),
        *((name, _WORKER) for name in (r"class PPORayActorGroup\b", r"def async_init_model\(", r"_actor_handlers")),
    ],
    "trainer_hooks": [
        *(
            (name, _TRAINER)
            for name in (r"class RayPPOTrainer\b", r"def save_checkpoints\(", r"dynamic_sampling\.type")
        ),
        *((rf"self\.{name}\b", _TRAINER) for name in ("cfg", "tracker", "generator", "all_metrics", "global_step")),
        *((rf"self\.{name}\b", _TRAINER) for name in ("train_dataloader", "total_training_steps")),
    ],
    "logs_ppo_clip_ratio": [(r"ppo_clip_ratio", _WORKER)],
    "logs_raw_grad_norm": [(r"raw_grad_norm", _WORKER)],
    "logs_assistant_tokens": [(r"avg_assistant_tokens", "{folder}/generators/utils.py")],
}
"""What the code does that no key shows, with each pattern that must be in its file. `versions.py` has the meanings."""
_REGISTERED = r"(class {}\(.*?\n\S)|(?:register_{}|{}Registry\.register)\((\s*[^\s,)]+)"
_CHOICES = {
    "advantage_estimator": (_REGISTERED.format("AdvantageEstimator", "advantage_estimator", "Estimator"), _LOSSES),
    "policy_loss_type": (_REGISTERED.format("PolicyLossType", "policy_loss", "Loss"), _LOSSES),
    "loss_reduction": (r"loss_reduction in (\(.*?\))", _VALIDATOR),
}
"""The code in which a key's choices stand, each in quotes. An entry point may register more."""
_FLAT_KEY = re.compile(r"generator\.\w+(\.\*)?")
_PASSED_ON = ("generator.sampling_params.*", "generator.eval_sampling_params.*")
"""Under Hydra, whatever else is in these goes to the inference engine."""


def read(install: Mapping[str, Any]) -> dict[str, Any]:
    tree = SourceTree(install["folders"])
    package = choose_package(install, [one for one in (SKYRL, SKYRL_TRAIN) if tree.file(one.name)])
    home = next(folder for folder in tree.folders if (folder / package.folder / "__init__.py").is_file())
    tree.folders.append(home / "skyrl-gym")  # The envs' configs, in a repository and in the wheels.
    entrypoint = install.get("entrypoint") or package.entrypoint
    table, is_own = _keys(tree, package, entrypoint, install.get("config") or (None, None))

    def code(file: str) -> str:
        return tree.text(file.format(folder=package.folder, engines=package.engines))

    for name, evidence in _FEATURES.items():
        if all(re.search(pattern, code(file)) for pattern, file in evidence):
            table[f"@{name}"] = ["feature"]
    for name, (pattern, file) in _CHOICES.items():
        places = re.finditer(pattern, code(file) + tree.read(tree.file(entrypoint)), re.DOTALL)
        words = {word for place in places for word in re.findall(r"""["']([\w+.-]+)["']""", place[0])}
        if entry := table.get(f"trainer.algorithm.{name}"):
            entry.append(sorted(words | {entry[1]} - {None}) if words else [])

    files = [*sorted(home.glob(f"{package.top}-*.dist-info/METADATA")), home / package.top / "__init__.py"]
    text = "\n".join(tree.read(file) for file in (*files, home / "pyproject.toml") if file.is_file())
    number = re.search(r"""(?mi)^_*version_* *[:=] *["']?((\d+)\.(\d+)[\w.+]*)""", text)
    is_numbered_apart = number and package is SKYRL and (int(number[2]), int(number[3])) > (0, 4)
    return {
        "version": number and number[1],
        "keys_version": number[1] if number and is_numbered_apart else package.release,
        "tables": {"any": table},
        "entrypoint": entrypoint if is_own else None,
        "sources": sorted(map(str, tree.sources)),
    }


def choose_package(install: Mapping[str, Any], present: Sequence[Package]) -> Package:
    """Choose by the entry point, and then by the version that was asked for."""
    if not present:
        raise ModuleNotFoundError(f"No module named {SKYRL.name!r}")
    entrypoint, version = str(install.get("entrypoint")), install.get("version")
    return max(present, key=lambda one: (entrypoint.startswith(f"{one.name}."), version == one.release))


def _keys(tree: SourceTree, package: Package, entrypoint: str, choice: Sequence[Any]) -> tuple[Table, bool]:
    """Read an entry point's keys, or else those of `main_base`. Also tell whether they are the entry point's."""
    own = _hydra_config(tree, entrypoint, *choice[:2])
    if any(choice[:2]) and own is None:
        raise FileNotFoundError(f"{entrypoint} has no config {'/'.join(filter(None, choice[:2]))}")
    has_parser = "from_cli_overrides" in tree.read(tree.file(entrypoint))
    if config := own or (None if has_parser else _hydra_config(tree, package.entrypoint)):
        groups = [one for one in choice[2:] if (config.folder / one.partition("=")[0]).is_dir()]
        table: Table = {"@hydra": ["feature"], "config-path": ["str"], "config-name": ["str"]}
        table |= {one.partition("=")[0]: ["group"] for one in groups} | {name: ["any"] for name in _PASSED_ON}
        return table | dict(_yaml_entries(tree.compose(config, groups))), own is not None
    section, is_own = config_of(tree, entrypoint)
    table = {name: [kind, _portable(default)] for name, kind, default in section.entries()}
    return _with_flat_keys(tree, package, table), is_own


def _hydra_config(tree: SourceTree, module: str, path: str | None = None, name: str | None = None) -> Any:
    """Find an entry point's config. SkyRL's name its folder by a variable, as in `Path(__file__).parent / "config"`."""
    variable = re.search(r"hydra\.main\(\s*(?:config_path *= *)?(?:str\()?(\w+) *[,)]", tree.read(tree.file(module)))
    found = tree.find(module, variable[1]) if variable and not path else None
    file = tree.file(found.module) if found else None
    if not (found and file):
        return tree.hydra_config(module, path, name)
    parts = re.findall(r"'([^']+)'", ast.unparse(found.node))
    configs = (tree.hydra_config(module, str(parent.joinpath(*parts)), name) for parent in file.absolute().parents)
    return next(filter(None, configs), None)


def _with_flat_keys(tree: SourceTree, package: Package, table: Table) -> Table:
    """Add the YAML config that some trees start from, always or when a command has one of `skyrl-train`'s keys."""
    file = tree.path(f"{package.folder}/config/ppo_base_config.yaml")
    if not (file and tree.find(f"{package.name}.config.legacy", "translate_legacy_config")):
        return table
    config = tree.compose(HydraConfig(file.parent.resolve(), file.stem))
    if "from_dict_config(overrides)" in tree.text(f"{package.folder}/config/config.py"):
        entries = _yaml_entries(config, follows=False)
        return table | {f"@flat.{name}": ["feature", default] for name, (_, default) in entries}
    # The file's flat keys replace the nested ones, whatever a command gives for those.
    flat = dict(_yaml_entries(config))
    own = {name: entry for name, entry in flat.items() if name not in table and _FLAT_KEY.fullmatch(name)}
    replaced = {"generator.inference_engine." + re.sub(r"^generator\.|inference_(engine_)?", "", name) for name in own}
    kept = {name: [entry[0], flat.get(name, entry)[1]] for name, entry in table.items() if name not in replaced}
    return kept | own | {"@merges_yaml": ["feature"]}


def _yaml_entries(config: Any, section: str = "", *, follows: bool = True) -> Iterator[tuple[str, list[Any]]]:
    """List the keys of a YAML file, which shows a type only by its default. Without `follows`, references are kept."""
    from omegaconf import OmegaConf

    for name, written, value in values(config):
        plain = OmegaConf.to_container(value) if OmegaConf.is_config(value) else value
        if name == "deepspeed_config":
            continue  # rlrun never chooses that strategy.
        if plain == {} or name.endswith(("_kwargs", "rope_scaling")):
            yield f"{section}{name}.*", ["any", None]
        elif isinstance(plain, dict):
            yield from _yaml_entries(value, f"{section}{name}.", follows=follows)
        else:
            # A fraction that defaults to nothing is written as 0.
            kind = "float" if type(plain) is int and not plain else type(plain).__name__
            kind = {"list": "list[any]", "NoneType": "any"}.get(kind, kind)
            yield section + name, [kind, _portable(plain if follows else written)]


def _portable(default: Any) -> Any:
    """Leave out the paths, which are this machine's."""
    is_plain = isinstance(default, bool | int | float | str | list) and default != []
    return default if is_plain and "/" not in str(default) else None
