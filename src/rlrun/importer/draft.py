"""Turn one launch of a trainer into a draft of an experiment: config options, Run keys and native keys."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlrun import backends
from rlrun.backends.base import Facts
from rlrun.backends.importing import USUAL_NODE_GPUS, ImportState, Reader, UnknownValueError, readers
from rlrun.backends.mapping import Setting
from rlrun.backends.native.syntax import CONFIG_FLAGS, NULL_KEYS
from rlrun.backends.native.version import choose
from rlrun.backends.support import VOCABULARY
from rlrun.config import keys, secrets
from rlrun.config.catalog import Catalog
from rlrun.config.installed import Installed
from rlrun.config.layers import Settings
from rlrun.config.overrides import format_value, literal, removal
from rlrun.config.resolve import resolve
from rlrun.config.schema import Run
from rlrun.findings import Finding, RlrunError, count, error, note, warning
from rlrun.importer import arguments, cluster, presets
from rlrun.importer.arguments import Arguments, is_plain, map_strings, same
from rlrun.importer.checkout import Tree
from rlrun.importer.launch import Launch, Script
from rlrun.importer.shell.source import unreadable
from rlrun.importer.shell.unknowns import Unknowns
from rlrun.plan import install
from rlrun.plan.install_cache import Source
from rlrun.runtime.secrets import is_secret, names_a_credential

_FILE = re.compile(r"\.\.?/.*|[^/\0~].*\.(py|ya?ml|jsonl?|parquet|jinja2?|txt)")
_INPUTS = ("model.path", "model.megatron_checkpoint", "env.train_data", "env.eval_data")
_SIZE = ("hardware.nodes", "hardware.gpus_per_node")
_LENGTH = ("run.steps", "run.epochs")
_NEUTRAL_UNLESS_GIVEN = (*VOCABULARY, "model.path", "run.eval_every", "run.save_every", "run.exit_every")
_NOT_IN_FLAGS = ("model.architecture.parameters", "model.architecture.context_tokens")
_TAKES_TEXT = re.compile(
    r"(path|dir|file|name|project|group|team|url|checkpoint|data|config|load|save|model|key|type|mode|id|host)s?$"
)
"""Only such a key can read a site value, which is text."""
_DUMMY_TEXT = "<site.open>"
_DUMMY_VALUES = {
    "hardware.gpus_per_node": USUAL_NODE_GPUS,
    "rollout.max_prompt_tokens": 1024,
    "rollout.max_response_tokens": 1024,
    "rollout.max_total_tokens": 16384,
    "optim.micro_batch_tokens": 16384,
}


@dataclass
class Draft:
    """One launch as config options and dotted keys, before it is written as an experiment."""

    launch: Launch
    version: str
    arguments: Arguments
    state: ImportState
    tree: Tree | None = None
    options: dict[str, str] = field(default_factory=dict)
    base: Mapping[str, Any] = field(default_factory=dict)
    """The values that the options set."""
    values: dict[str, Any] = field(default_factory=dict)
    """Every key that must have a certain value, also where the options give it that."""
    unknown: dict[str, str] = field(default_factory=dict)
    """The keys that are left for the user, each with the text that holds its unknown, or a reason."""
    assumed: dict[str, Any] = field(default_factory=dict)
    """The likeliest values of some of those."""
    defaulted: set[str] = field(default_factory=set)
    refused: set[str] = field(default_factory=set)
    """Native keys whose values no Run gives."""
    findings: list[Finding] = field(default_factory=list)

    @property
    def reader(self) -> Reader:
        return readers()[self.launch.backend]

    @property
    def dummy_values(self) -> dict[str, Any]:
        """Return dummy values for the unknown keys, so that the others can be checked. A native key gets None."""

        def dummy(key: str) -> Any:
            usual = _DUMMY_VALUES.get(key, keys.DEFAULTS.get(key))
            if usual is not None:
                return usual
            return _DUMMY_TEXT if keys.takes_text(key) else 1

        return {key: dummy(key) if key in keys.FIELDS else None for key in self.unknown} | self.assumed

    def leave_open(self, key: str, reason: str) -> None:
        """Leave a key to the user, though a value has been derived, with which the rest is checked meanwhile."""
        self.unknown[key], self.assumed[key] = reason, self.values.pop(key, keys.DEFAULTS[key])

    def native_key(self, name: str) -> str:
        return f"native.{self.launch.backend}.{name}"

    def parsed(self, arguments: Iterable[Sequence[str]]) -> Iterator[tuple[str, Any]]:
        """Parse planned arguments as the script's were parsed."""
        for words in arguments:
            for name, value, _ in self.reader.parse(words, self.version, self.state.installed):
                yield name.removeprefix("--") if self.tree else name, value


def make_draft(
    launch: Launch, script: Script, name: str, catalog: Catalog, origin: str | Tree, *, any_model: bool = False
) -> Draft:
    """Derive a Run from a launch. `origin` is the release that it was written for, or its own copy of the framework."""
    reader, tree = readers()[launch.backend], origin if isinstance(origin, Tree) else None
    version = reader.version(launch.entrypoint, launch.words) if tree else str(origin)
    found, installed = arguments.parse(launch, script, reader, version), None
    if tree:
        installed = _read_tree(tree, launch, found, version)
        version = install.number_of(installed) or version
        found = arguments.parse(launch, script, reader, version, installed)
        for flag in CONFIG_FLAGS:  # The tree has the file, so the flags are kept.
            if f"--{flag}" in found.values:
                found.values[flag], found.places[flag] = found.values.pop(f"--{flag}"), found.places[f"--{flag}"]
    else:
        arguments.add_config_file(found, launch, script, reader.own_configs)
    starts_there = launch.directory == tree.checkout if tree else reader.starts_in_checkout
    for key, value in found.values.items():
        if not (starts_there or key.lstrip("-") in CONFIG_FLAGS):
            found.values[key] = map_strings(value, lambda text: _absolute(text, launch))
    state = ImportState(found.values, launch.entrypoint, launch.hints, installed)
    try:
        reader.read(state, version)
    except UnknownValueError as problem:
        unknown = script.unknowns.within(problem.args[0])[0]
        reason = f"{unknown.name} {unknown.reason}, and decides what other keys mean. Add --env {unknown.name}=VALUE."
        raise unreadable(unknown.place, reason) from problem
    config = next((key for key in found.values if key.startswith("--config-") and key not in state.remarks), None)
    if config:
        reason = "the trainer's config is not here, or does more than add keys to the framework's own."
        raise unreadable(found.places[config], f"{config}: {reason} Its settings cannot be known.")

    draft = Draft(launch, version, found, state, tree, values=dict(state.values), unknown=dict(state.unknown))
    draft.defaulted, draft.findings = set(state.defaulted), [*found.findings, *state.findings]
    _add_cluster(draft)
    _resolve_paths(draft)
    _add_variables(draft, script)
    _choose_presets(draft, script, name, catalog, any_model=any_model)
    _undo_presets(draft)
    _add_native_keys(draft, script.unknowns)
    return draft


def _read_tree(tree: Tree, launch: Launch, found: Arguments, version: str) -> Installed:
    release = choose(readers()[launch.backend].backend.versions, version)
    config = release.syntax.config_choice({name.removeprefix("--"): value for name, value in found.values.items()})
    is_own = launch.entrypoint == release.entrypoint
    entrypoint = None if is_own or "\0" in launch.entrypoint else launch.entrypoint
    try:
        return install.read_source(Source(launch.backend, None, tree.folders, entrypoint, config))
    except install.UnreadError as problem:
        message = f"{problem} Add --backend-version VERSION to import the script without them."
        raise RlrunError(error("install-not-read", message)) from problem


def _absolute(text: str, launch: Launch) -> str:
    """Make a relative file path absolute, since the trainer will not start in the script's folder."""
    is_relative = _FILE.fullmatch(text) and not re.search(r"://|\$\{|\s", text)
    return os.path.normpath(os.path.join(launch.directory, text)) if is_relative else text


def _add_cluster(draft: Draft) -> None:
    values = draft.values
    _reserve_spare_gpus(draft)
    for key, value in draft.launch.hints.items():
        if key in _SIZE and (key in values or key in draft.unknown):
            if values.get(key, value) != value:
                message = f"The job has {key}={format_value(value)}, but the trainer and experiment use {values[key]}."
                draft.findings.append(warning("allocation-differs", message, key))
        elif key in _SIZE and not isinstance(value, int):
            draft.unknown[key] = value if "\0" in value else f"is `{value}` to torchrun"
        else:
            values[key] = value
    key = "hardware.gpus_per_node"
    if key not in values and key not in draft.unknown:
        values[key] = USUAL_NODE_GPUS
        message = f"The script does not say how many GPUs a node has. The experiment has {USUAL_NODE_GPUS}."
        draft.findings.append(warning("not-in-script", message, key))


def _reserve_spare_gpus(draft: Draft) -> None:
    """Keep a job's size where its trainer takes only a part, since a fork may place another model on the rest."""
    values, key = draft.values, "hardware.reserved_gpus"
    sizes: list[Any] = [source.get(size) for source in (values, {**values, **draft.launch.hints}) for size in _SIZE]
    if not (draft.tree and all(type(size) is int for size in sizes)):
        return
    nodes, width, job_nodes, job_width = sizes
    spare = job_nodes * job_width - nodes * width
    has_cell = draft.reader.backend.support_for(None)[key].covers(key, spare)
    if spare > 0 and has_cell and (width == job_width or nodes == job_nodes == 1):
        values |= {_SIZE[0]: job_nodes, _SIZE[1]: job_width, key: values.get(key, 0) + spare}
        message = (
            f"The job has {count(spare, 'GPU')} more than the trainer's keys place, which the experiment reserves."
        )
        fix = [f"{_SIZE[0]}={nodes}", f"{_SIZE[1]}={width}", f"{key}={values[key] - spare}"]
        draft.findings.append(warning("allocation-differs", message, key, fix=fix, otherwise="leave it as it is"))


def _resolve_paths(draft: Draft) -> None:
    launch, values = draft.launch, draft.values
    has_moved = launch.directory != os.getcwd()
    for key in _INPUTS:
        path = values.get(key) or ""
        is_path = re.match(r"\.\.?/|[^/\0~]+/.*/", path) or _absolute(path, launch) != path
        is_there = path and not re.search(r"^[/~]|\0", path) and os.path.exists(os.path.join(launch.directory, path))
        if has_moved and (is_path or is_there):
            values[key] = draft.state.relocated(path, os.path.normpath(os.path.join(launch.directory, path)))
        elif path.startswith(f"{os.getcwd()}/") and not any(path in word for word in launch.words):
            values[key] = f"./{os.path.relpath(path)}"  # As in the script, it counts from where the run is started.
    is_script = draft.reader.starts_in_checkout or launch.entrypoint.endswith(".py")
    if draft.tree:
        values["backend.checkout"] = draft.tree.checkout
    elif is_script and not launch.entrypoint.startswith(("/", "\0")):
        path = os.path.join(launch.directory, launch.entrypoint)
        if has_moved or ("\0" not in path and os.path.isfile(path)):
            values["backend.checkout"] = launch.directory


def _add_variables(draft: Draft, script: Script) -> None:
    names, left_out = set(draft.arguments.secrets.values()), []
    for name, text in draft.launch.variables.items():
        key = f"backend.variables.{name}"
        holds_one = is_secret(name, text) or text in draft.arguments.secret_values
        if holds_one or names_a_credential(name) or any(one.is_secret for one in script.unknowns.within(text)):
            if text:
                names.add(name.upper())
        elif cluster.is_set_by_launcher(name) or secrets.refusal(key, text, "") or not name.isidentifier():
            left_out.append(name)
        else:
            draft.values[key] = text
    if draft.tree and draft.tree.framework != draft.tree.checkout:
        key, framework = "backend.variables.PYTHONPATH", draft.tree.framework
        others = [one for one in draft.values.get(key, "").split(os.pathsep) if one and one != framework]
        draft.values[key] = os.pathsep.join([framework, *others])
    if names:
        draft.values["run.secrets"] = sorted({re.sub(r"^(?=\d|$)|[^A-Z\d_]", "_", name) for name in names})
    if left_out:
        message = f"Variables set by the launcher, or named like secrets, were left out: {', '.join(left_out)}."
        draft.findings.append(note("variable-left-out", message))


def _choose_presets(draft: Draft, script: Script, name: str, catalog: Catalog, *, any_model: bool) -> None:
    values = draft.values
    model, has_preset_weights = (presets.ANY_MODEL, False) if any_model else presets.model_preset(values, catalog)
    if model == presets.ANY_MODEL and any(one.name == draft.reader.shape_list for one in draft.launch.unknown_lists):
        model = presets.preset_of_file(() if any_model else script.missing_sources, catalog)
    hardware = presets.hardware_preset(values, catalog)
    draft.options = {"model": model, "env": "native", "backend": draft.launch.backend, "hardware": hardware}
    if launcher := values.pop("launcher.name", None):
        draft.options["launcher"] = launcher
    draft.base = presets.values_of(catalog, tuple(draft.options.items()))
    # The site file finds weights by the model's name, so other weights than a preset's need another.
    own = presets.model_name(values) or name
    if own in catalog.options("model"):
        own += "_imported"
    values["model.name"] = model if has_preset_weights else own
    values |= {"env.name": name} if draft.tree else {"backend.version": draft.version, "env.name": name}
    if hardware == presets.ANY_GPU:
        size = "x".join(str(values.get(key, "n")) for key in _SIZE)
        values["hardware.name"] = size + values.get("hardware.gpu", "gpu")


def _undo_presets(draft: Draft) -> None:
    """Reset the keys that the presets set and the script does not, so that they never reach the trainer."""
    values, derived = draft.values, {*draft.values, *draft.unknown}
    neutral = list(_NEUTRAL_UNLESS_GIVEN)
    if "model.architecture.family" in values:
        neutral += [key for key in keys.DEFAULTS if key.startswith("model.architecture.") and key not in _NOT_IN_FLAGS]
    values |= {key: keys.DEFAULTS[key] for key in neutral if key not in derived}
    if derived.isdisjoint(_LENGTH):
        values["run.steps"] = draft.base["run.steps"]
        message = f"The script does not say how long to train. The experiment has run.steps={values['run.steps']}."
        draft.findings.append(warning("not-in-script", message, "run.steps"))


def _add_native_keys(draft: Draft, unknowns: Unknowns) -> None:
    """Keep as native keys all of the script's arguments that `translate` does not reproduce from the Run keys."""

    def with_dummies(value: Any) -> Any:
        return map_strings(value, lambda text: unknowns.replaced(text, lambda _: _DUMMY_TEXT))

    state = draft.state
    given = {name: value for name, value in state.args.items() if not name.startswith("--") and is_plain(value)}
    values = {key: with_dummies(value) for key, value in (draft.values | draft.dummy_values).items()}
    # A companion may take a key over from the Run.
    every = values | {draft.native_key(name): with_dummies(value) for name, value in (given | state.companions).items()}
    managed = {setting.name: setting for setting in draft.reader.managed(_resolve_run(draft, every))}
    written = _translated(draft, _resolve_run(draft, values))

    native: dict[str, Any] = {}
    unknown_keys = {*draft.unknown, "run.root"}
    for name, value in given.items():
        is_unmapped = name in state.unmapped - state.used
        is_written = name in written and same(with_dummies(value), written[name])
        if (is_written and name not in managed) or (not is_unmapped and (is_written or name in state.remarks)):
            continue
        if name not in managed:
            native[name] = value
        elif is_unmapped or (name in written and unknown_keys.isdisjoint(managed[name].keys)):
            native[name] = value
            draft.refused.add(name)
    # A default that no Run gives, such as a critic, must not silently turn into another.
    for name in sorted((state.unmapped - state.used - state.args.keys()) & managed.keys()):
        default = state.defaults.get(name)
        if is_plain(default) and not same(default, written.get(name)):
            native[name] = default
            draft.refused.add(name)
    # rlrun's default settings may depend on the native keys, so the arguments left to them are checked again.
    own = {draft.native_key(name): with_dummies(value) for name, value in (native | state.companions).items()}
    rewritten = _translated(draft, _resolve_run(draft, values | own))
    for name in [name for name in given if name in written and name not in (*managed, *native)]:
        if not same(written[name], rewritten.get(name)):
            native[name] = given[name]
    draft.findings += (_refusal(draft, managed[name], native[name]) for name in native if name in draft.refused)
    if draft.tree:  # Its code may read what the framework's own would not.
        unread = draft.reader.backend.native.read_by_forks(_resolve_run(draft, values))
        left_out = (name for name in given if name not in rewritten and re.fullmatch(unread, name))
        native |= {name: given[name] for name in left_out if not same(given[name], state.defaults.get(name))}
    if not draft.launch.is_partial:
        native |= _framework_defaults(draft, {name: value for name, value in written.items() if name not in managed})

    if nulls := _null_keys(draft, _resolve_run(draft, values | own), rewritten):
        native[NULL_KEYS] = nulls

    for name, value in (native | state.companions).items():
        if isinstance(value, str) and unknowns.whole(value) and not _TAKES_TEXT.search(name):
            draft.unknown[draft.native_key(name)] = value
        else:
            draft.values[draft.native_key(name)] = value
    for unknown in draft.launch.unknown_lists:
        if unknown.name != draft.reader.shape_list:
            draft.unknown[draft.native_key(unknown.name)] = unknowns.mark(unknown)


def _null_keys(draft: Draft, run: Run, written: Mapping[str, Any]) -> list[str]:
    """List the keys that are null for the script, and would not be for the run."""
    state, backend = draft.state, draft.reader.backend
    if not backend.version_of(run).syntax.has_null:
        return []
    config = backend.effective_config(run, Facts(run.run.steps or 0, None, {}))
    nulls = (name for name, value in state.args.items() if value is None)
    given = [name for name in nulls if draft.tree or state.defaults.get(name) or name in config.table.references]
    by_default = [
        name
        for name in (written if draft.tree else ())
        if config.table.is_in_config(name) and name not in (*state.args, *state.defaults, *state.companions)
    ]
    names = (name for name in (*given, *by_default) if not (config.managed.owner(name) or name in state.remarks))
    return [name for name in names if name in state.args or not backend.only_logs(name)]


def _framework_defaults(draft: Draft, rlrun_defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the framework's defaults, which the script relied on, for the keys where rlrun's default differs."""
    kept, backend = {}, draft.reader.backend
    for name, value in rlrun_defaults.items():
        default, is_from_preset = draft.state.defaults.get(name), draft.native_key(name) in draft.base
        if name in draft.state.args or same(default, value):
            continue
        matters = not backend.leaves_maths_alone(name) or (draft.tree and name not in draft.state.remarks)
        if is_from_preset or (is_plain(default) and matters):
            kept[name] = None if is_from_preset else default
            draft.defaulted.add(draft.native_key(name))
    return kept


def _resolve_run(draft: Draft, values: Mapping[str, Any]) -> Run:
    merged = {**draft.base, **{key: map_strings(value, literal) for key, value in values.items()}}
    settings = Settings({key: value for key, value in merged.items() if value is not None or key in keys.FIELDS})
    try:
        return resolve(settings, Settings(dict(draft.base))).with_installed(draft.state.installed)
    except RlrunError as problem:
        raise unreadable(draft.launch.place, f"the trainer's arguments make no Run. {problem}") from problem


def _translated(draft: Draft, run: Run) -> dict[str, Any]:
    command = backends.get(run.backend.name).translate(run, Facts(run.run.steps or 0, None, {}), Path("/"))
    return dict(draft.parsed(argument.words for argument in command.arguments))


def _refusal(draft: Draft, setting: Setting, value: Any) -> Finding:
    key, place = draft.native_key(setting.name), draft.arguments.places.get(setting.name, "the framework's default")
    message = (
        f"{draft.reader.as_written(setting.name)} is {format_value(value)} ({place}), and no value of "
        f"{setting.keys[0]} gives that. It is kept as a native key, and `train` refuses the experiment while it is "
        f"there. Without it, the run trains with {format_value(setting.value)}."
    )
    return error("cannot-be-expressed", message, key, fix=[removal(key)])
