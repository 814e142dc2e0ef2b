"""Reads the keys of a verl tree, with their types and defaults, and what its code does. It imports none of verl."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from rlrun_source_tree import HydraConfig, SourceTree, literal, values

ENTRYPOINT = "verl.trainer.main_ppo"
Table = dict[str, list[Any]]

_ACTOR = "actor_rollout_ref.actor"
_BUILT = re.compile(r"(actor_rollout_ref\.(actor|ref|rollout|model)|critic)\b")
"""The sections that verl turns into dataclasses, which refuse any other key."""
_PLAIN_TYPES = ("bool", "int", "float", "str", "list", "dict")
_TRAINER, _WORKERS = "verl/trainer/ppo/**/*.py", "verl/workers/fsdp_workers.py"
_MAIN, _OWN_MAIN, _REWARD_LOOP = "verl/trainer/main_ppo.py", "ENTRYPOINT", "verl/experimental/reward*/**/*.py"

_LOOKED_UP = (
    (f"{_ACTOR}.optim.betas", ["+list", [0.9, 0.999]], r"get\(.betas", _WORKERS),
    (f"{_ACTOR}.optim.weight_decay", ["+float", 0.01], r"get\(.weight_decay", _WORKERS),
    ("data.seed", ["+int", 1], r"data(_config)?\.get\(.seed., 1\)", _TRAINER, _MAIN),
    ("trainer.val_before_train", ["+bool", True], r"get\(.val_before_train", _TRAINER),
    ("trainer.val_only", ["+bool", False], r"get\(.val_only", _TRAINER),
    ("reward_model.reward_kwargs.*", ["any"], r"reward_model\.get\(.reward_kwargs", _OWN_MAIN),
    ("reward.reward_kwargs.*", ["any"], r"reward\.get\(.reward_kwargs", _REWARD_LOOP),
    ("ray_kwargs.ray_init.*", ["any"], r"ray\.init\(\*\*", _OWN_MAIN, _MAIN),
)
"""Keys that rlrun writes, and that some releases read though their configs lack them; with the code that shows it."""
_FEATURES = {
    "own_workers": (r"class ActorRolloutRefWorker", _WORKERS),
    "minibatch_in_prompts": (r"ppo_mini_batch_size \*=? *[\w.]*rollout\.n\b", _WORKERS, _TRAINER),
    "takes_last_step": (r"is_last_step|global_steps > self\.total_training_steps", _TRAINER),
    "marks_checkpoints": (r"latest_checkpointed_iteration", _TRAINER),
    "file_logger": (r"VERL_FILE_LOGGER_PATH", "verl/utils/tracking.py"),
    "jsonl": (r"\.jsonl\b", "verl/utils/dataset/rl_dataset.py"),
    "async_reward": (r"iscoroutinefunction", _REWARD_LOOP),
    "reward_dicts": (r"return_dict", "verl/workers/reward_manager/dapo.py"),
    "migrates_reward_keys": (r"= migrate_legacy_reward_impl\(", _OWN_MAIN),
    "batches_whole_samples": (r"max_num_batched_tokens < max_model_len", "verl/workers/rollout/vllm_rollout/*.py"),
    "trainer_hooks": (
        r"(?s)import calculate_debug_metrics.*get_seqlen_balanced_part.*def _build_replay_buffer.*refill_fn=self",
        "verl/trainer/ppo/v1/trainer_base.py",
    ),
    "model_merger": (r"def main\(", "verl/model_merger/__main__.py"),
}
"""What the code does that no key shows. `versions.py` says what each means."""
_CHOICES = {
    "algorithm.adv_estimator": (
        r"(?:adv_estimator *(?:==|in) *|register_adv_est\()([\[(][^\])]*|\S+)|(class AdvantageEstimator.*?\n\S)",
        _TRAINER,
    ),
    f"{_ACTOR}.policy_loss.loss_mode": (
        r"(?:register_policy_loss\(|loss_mode == )(\S+)",
        _TRAINER,
        "verl/workers/actor/*.py",
    ),
    f"{_ACTOR}.loss_agg_mode": (r"loss_agg_mode (?:==|in) ([\[(][^\])]*|\S+)", _TRAINER),
    "trainer.logger": (r"supported_backend = (\[.*?\])|backend == (.tracking.)", "verl/utils/tracking.py"),
    "@reward_sources": (r"data_source (?:==|in) ([\[(][^\])]*|\S+)", "verl/utils/reward_score/__init__.py", _MAIN),
}
"""The code in which a key's choices stand, each in quotes."""
_COSINE = (r"get_cosine_schedule_with_warmup\(", _WORKERS, "verl/workers/engine/fsdp/*.py")


def read(install: dict[str, Any]) -> dict[str, Any]:
    tree = SourceTree.of(install, "verl")
    entrypoint = install.get("entrypoint") or ENTRYPOINT
    choice = install.get("config") or (None, None)
    flags, overrides = choice[:2], choice[2:]
    own = tree.hydra_config(entrypoint, *flags)
    if any(flags) and own is None:
        raise FileNotFoundError(f"{entrypoint} has no config {'/'.join(filter(None, flags))}")
    folder = tree.path("verl/trainer/config")
    if folder is None:
        raise FileNotFoundError("verl/trainer/config is not there")
    usual = HydraConfig(folder.resolve(), "ppo_trainer")
    config, code = own or usual, _Code(tree, entrypoint if own else ENTRYPOINT)

    groups = [one for one in overrides if (folder / one.partition("=")[0]).is_dir()]
    first = _table(code, config, *groups)
    tables = {"megatron" if first.get(f"{_ACTOR}.strategy", [])[1:2] == ["megatron"] else "fsdp": first}
    if "fsdp" in tables and "model_engine" in first and "@own_workers" not in first:
        tables["megatron"] = _table(code, config, *groups, "model_engine=megatron")
    elif config == usual and (folder / "ppo_megatron_trainer.yaml").is_file():
        megatron = _table(code, usual._replace(name="ppo_megatron_trainer"))
        # Before this key came, the engine had models of its own, and took few of the optimiser's keys.
        if f"{_ACTOR}.megatron.override_transformer_config.recompute_granularity" in megatron:
            tables["megatron"] = megatron | {"@megatron_config": ["feature"]}
    return {
        "version": tree.read(tree.path("verl/version/version")).strip() or None,
        "tables": tables,
        "entrypoint": entrypoint if own else None,
        "sources": sorted(map(str, tree.sources)),
    }


class _Code:
    """The text of a tree, searched by a pattern and the files to look in."""

    def __init__(self, tree: SourceTree, entrypoint: str) -> None:
        self.tree, self._entrypoint = tree, entrypoint

    def has(self, pattern: str, *files: str) -> bool:
        return bool(re.search(pattern, self._text(files)))

    def quoted(self, pattern: str, *files: str) -> list[str]:
        places = ("".join(match.groups("")) for match in re.finditer(pattern, self._text(files), re.DOTALL))
        return sorted({word for place in places for word in re.findall(r"""["']([\w/+.-]+)["']""", place)})

    def _text(self, files: tuple[str, ...]) -> str:
        own = self.tree.read(self.tree.file(self._entrypoint)) if _OWN_MAIN in files else ""
        return own + self.tree.text(*files)


def _table(code: _Code, config: HydraConfig, *overrides: str) -> Table:
    table: Table = {name: ["str"] for name in ("hydra.run.dir", "config-path", "config-name")}
    table |= _entries(code.tree, code.tree.compose(config, overrides))
    table |= {name: ["group"] for name, _, _ in (one.partition("=") for one in overrides) if name not in table}
    takes_any_name = [name for name, (kind, *_) in table.items() if kind.removeprefix("+") in ("dict", "any")]
    table |= {f"{name}.*": ["any"] for name in takes_any_name}

    for name, entry, *evidence in _LOOKED_UP:
        section = name.removesuffix(".*").rpartition(".")[0]
        is_open = section not in table and any(other.startswith(f"{section}.") for other in table)
        if name not in table and is_open and code.has(*evidence):
            table[name] = list(entry)
    table |= {f"@{name}": ["feature"] for name, evidence in _FEATURES.items() if code.has(*evidence)}
    table["@reward_sources"] = ["feature"]

    choices = {name: code.quoted(*evidence) for name, evidence in _CHOICES.items()}
    # The first releases with this key had PPO's loss outside their registry.
    choices[f"{_ACTOR}.policy_loss.loss_mode"] = sorted({*choices[f"{_ACTOR}.policy_loss.loss_mode"], "vanilla"})
    if not code.has(*_COSINE):
        choices[f"{_ACTOR}.optim.warmup_style"] = ["constant"]
    return table | {
        name: [*[*table[name], None][:2], words, *table[name][3:]] for name, words in choices.items() if name in table
    }


def _entries(tree: SourceTree, config: Any, section: str = "") -> Iterator[tuple[str, list[Any]]]:
    """List each key of a config with its type and default, as rlrun's key tables have them."""
    from omegaconf import OmegaConf

    fields = {}
    if "_target_" in config and _BUILT.match(section):
        fields = tree.fields(*config["_target_"].rsplit(".", 1))
    if fields:
        yield section.rstrip("."), ["closed"]
    for name, written, value in values(config):
        if OmegaConf.is_dict(value) and isinstance(written, str):
            yield section + name, ["str"]  # It refers to another section, and Hydra sets nothing through it.
        elif written and isinstance(written, dict):
            yield from _entries(tree, value, f"{section}{name}.")
        elif name != "_target_":
            plain = OmegaConf.to_container(value) if OmegaConf.is_config(value) else value
            reference = " ".join(str(written).split()) if "${" in str(written) else ""
            default = None if isinstance(plain, dict) or reference else plain
            annotation = fields[name].annotation if name in fields else None
            yield section + name, [_kind(annotation, written if written == "???" else plain), default, [], reference]
    for name, field in fields.items():
        if name not in config.keys() and not name.startswith("_"):  # noqa: SIM118  `in` passes over a `???`.
            yield section + name, [f"+{_kind(field.annotation, None)}", literal(field.default)]


def _kind(annotation: ast.expr | None, default: Any) -> str:
    actual = type(default).__name__ if type(default).__name__ in _PLAIN_TYPES else "any"
    if annotation is None:
        return "float" if actual == "int" and default in (0, 1) else actual  # As in `temperature: 0`.
    declared = re.sub(r"(typing\.)?Optional\[| \| None", "", ast.unparse(annotation))
    plain = re.fullmatch(r"(\w+)(\[.*)?\]?", declared)
    # Where verl's own default is not of the declared type, the declaration is no guide.
    fits = plain and (actual in ("any", plain[1]) or (actual, plain[1]) == ("int", "float"))
    return plain[1] if plain and fits and plain[1] in _PLAIN_TYPES else "any"
