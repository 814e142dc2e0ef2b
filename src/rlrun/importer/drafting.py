"""A launch's arguments, cluster and variables become a draft."""

from __future__ import annotations

import os
import re

from rlrun.backends.importing import USUAL_NODE_GPUS, ImportState, NotSettledError, readers
from rlrun.backends.support import VOCABULARY
from rlrun.config import keys, secrets
from rlrun.config.catalog import Catalog
from rlrun.config.overrides import format_value
from rlrun.findings import note, warning
from rlrun.importer import arguments, cluster, native, presets
from rlrun.importer.draft import Draft
from rlrun.importer.launch import Launch, Script
from rlrun.importer.shell.source import unreadable
from rlrun.importer.values import mapped
from rlrun.runtime.secret_detection import is_secret, names_a_credential

_FILE = re.compile(r"\.\.?/.*|[^/\0~].*\.(py|ya?ml|jsonl?|parquet|jinja2?|txt)")
_INPUTS = ("model.path", "model.megatron_checkpoint", "env.train_data", "env.eval_data")
_SIZE = ("hardware.nodes", "hardware.gpus_per_node")
_LENGTH = ("run.steps", "run.epochs")
_NEUTRAL_UNLESS_GIVEN = (*VOCABULARY, "model.path", "run.eval_every", "run.save_every", "run.exit_every")
_NOT_IN_FLAGS = ("model.architecture.parameters", "model.architecture.context_tokens")


def make_draft(
    launch: Launch, script: Script, name: str, catalog: Catalog, version: str | None, *, any_model: bool = False
) -> Draft:
    reader = readers()[launch.backend]
    version = version or reader.version(launch.entrypoint, launch.words)
    found = arguments.parse(launch, script, reader, version)
    arguments.add_config_file(found, launch, script, reader.own_configs)
    if not reader.starts_in_checkout:
        settings = {key: value for key, value in found.values.items() if not key.startswith("--config-")}
        found.values |= {key: mapped(value, lambda text: _located(text, launch)) for key, value in settings.items()}
    reading = ImportState(found.values, launch.entrypoint, launch.hints)
    try:
        reader.read(reading, version)
    except NotSettledError as problem:
        unknown = script.unknowns.within(problem.args[0])[0]
        reason = f"{unknown.name} {unknown.reason}, and decides what other keys mean. Add --env {unknown.name}=VALUE."
        raise unreadable(unknown.place, reason) from problem
    if config := next((key for key in found.values if key.startswith("--config-") and key not in reading.remarks), ""):
        reason = "the trainer's config is not here, or does more than add keys to the framework's own."
        raise unreadable(found.places[config], f"{config}: {reason} Its settings cannot be known.")

    draft = Draft(launch, version, found, reading, values=dict(reading.values), unsettled=dict(reading.unsettled))
    draft.defaulted, draft.findings = set(reading.defaulted), [*found.findings, *reading.findings]
    _cluster(draft)
    _paths(draft)
    _variables(draft, script)
    _options(draft, script, name, catalog, any_model=any_model)
    _undo_presets(draft)
    native.add_native_keys(draft, script.unknowns)
    return draft


def _located(text: str, launch: Launch) -> str:
    """The trainer will start in another folder than the script's."""
    is_relative = _FILE.fullmatch(text) and not re.search(r"://|\$\{|\s", text)
    return os.path.normpath(os.path.join(launch.directory, text)) if is_relative else text


def _cluster(draft: Draft) -> None:
    values = draft.values
    for key, value in draft.launch.hints.items():
        if key in _SIZE and (key in values or key in draft.unsettled):
            if values.get(key, value) != value:
                message = (
                    f"The job has {key}={format_value(value)}, but its trainer uses {values[key]}, as the experiment "
                    "does."
                )
                draft.findings.append(warning("allocation-differs", message, key))
        elif key in _SIZE and not isinstance(value, int):
            draft.unsettled[key] = value if "\0" in value else f"is `{value}` to torchrun"
        else:
            values[key] = value
    if (key := "hardware.gpus_per_node") not in (*values, *draft.unsettled):
        values[key] = USUAL_NODE_GPUS
        message = f"The script does not say how many GPUs a node has. The experiment has {USUAL_NODE_GPUS}."
        draft.findings.append(warning("not-in-script", message, key))


def _paths(draft: Draft) -> None:
    launch, values = draft.launch, draft.values
    has_moved = launch.directory != os.getcwd()
    for key in _INPUTS:
        path = values.get(key) or ""
        if has_moved and re.match(r"\.\.?/|[^/\0~]+/.*/", path):
            values[key] = draft.reading.relocated(path, os.path.normpath(os.path.join(launch.directory, path)))
        elif path.startswith(f"{os.getcwd()}/") and not any(path in word for word in launch.words):
            values[key] = f"./{os.path.relpath(path)}"  # As in the script, it counts from where the run is started.
    is_script = draft.reader.starts_in_checkout or launch.entrypoint.endswith(".py")
    if is_script and not launch.entrypoint.startswith(("/", "\0")):
        path = os.path.join(launch.directory, launch.entrypoint)
        if has_moved or ("\0" not in path and os.path.isfile(path)):
            values["backend.checkout"] = launch.directory


def _variables(draft: Draft, script: Script) -> None:
    names, left_out = set(draft.arguments.secrets.values()), []
    for name, text in draft.launch.variables.items():
        key = f"backend.variables.{name}"
        holds_one = is_secret(name, text) or text in draft.arguments.secret_values
        if holds_one or names_a_credential(name) or any(one.is_secret for one in script.unknowns.within(text)):
            names |= {name.upper()} if text else set()
        elif cluster.is_the_launchers(name) or secrets.refusal(key, text, "") or not name.isidentifier():
            left_out.append(name)
        else:
            draft.values[key] = text
    if names:
        draft.values["run.secrets"] = sorted({re.sub(r"^(?=\d|$)|[^A-Z\d_]", "_", name) for name in names})
    if left_out:
        message = (
            f"Variables that the launcher sets, or that are named like secrets, were left out: {', '.join(left_out)}."
        )
        draft.findings.append(note("variable-left-out", message))


def _options(draft: Draft, script: Script, name: str, catalog: Catalog, *, any_model: bool) -> None:
    values = draft.values
    model, is_the_presets = (presets.ANY_MODEL, False) if any_model else presets.model_preset(values, catalog)
    if model == presets.ANY_MODEL and any(one.name == draft.reader.shape_list for one in draft.launch.open_lists):
        model = presets.preset_of_file(() if any_model else script.missing_sources, catalog)
    hardware = presets.hardware_preset(values, catalog)
    draft.options = {"model": model, "env": "native", "backend": draft.launch.backend, "hardware": hardware}
    if launcher := values.pop("launcher.name", None):
        draft.options["launcher"] = launcher
    draft.base = presets.values_of(catalog, tuple(draft.options.items()))
    # The site file finds weights by the model's name, so other weights than a preset's need another.
    own = presets.model_name(values) or name
    values["model.name"] = model if is_the_presets else f"{own}_imported" if own in catalog.options("model") else own
    values |= {"backend.version": draft.version, "env.name": name}
    if hardware == presets.ANY_GPU:
        values["hardware.name"] = "x".join(str(values.get(key, "n")) for key in _SIZE) + values.get(
            "hardware.gpu", "gpu"
        )


def _undo_presets(draft: Draft) -> None:
    """Nothing that the options set may reach the trainer, unless the script has it too."""
    values, settled = draft.values, {*draft.values, *draft.unsettled}
    neutral = list(_NEUTRAL_UNLESS_GIVEN)
    if "model.architecture.family" in values:
        neutral += [key for key in keys.DEFAULTS if key.startswith("model.architecture.") and key not in _NOT_IN_FLAGS]
    values |= {key: keys.DEFAULTS[key] for key in neutral if key not in settled}
    if settled.isdisjoint(_LENGTH):
        values["run.steps"] = draft.base["run.steps"]
        message = f"The script does not say how long to train. The experiment has run.steps={values['run.steps']}."
        draft.findings.append(warning("not-in-script", message, "run.steps"))
