"""Write drafts as experiment and sweep files, in the YAML that a person would have written."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from rlrun import backends
from rlrun.config import keys, secrets
from rlrun.config.overrides import literal
from rlrun.config.resolve import MISSING
from rlrun.importer import presets
from rlrun.importer.arguments import map_strings
from rlrun.importer.draft import Draft
from rlrun.importer.launch import Script
from rlrun.importer.shell.unknowns import Unknown

_ORDER = ("site", "backend", "model", "env", "hardware", "launcher", "algorithm", "rollout", "optim", "run", "native")
_SHAPE = "model.architecture"
_ALWAYS = re.compile(
    r"algorithm\.(clamp_eps_\w+|group_size|prompts_per_step|minibatches|kl_beta|normalize_by_std|loss_aggregation)"
    r"|rollout\.temperature|optim\.(lr|schedule|weight_decay|grad_clip)|hardware\.(nodes|gpus_per_node)"
    r"|backend\.version|model\.(name|recompute)|rollout\.max_(prompt|response)_tokens"
    r"|run\.(seed|steps|eval_every|save_every)"
)
"""Keys written even if the presets agree: the main hyperparameters, and those that another backend's preset changes."""


class MissingValue(NamedTuple):
    """A value that the user must fill in."""

    key: str
    place: str
    reason: str
    fix: str


class Document:
    """The files of an import. The first draft is the experiment, and the drafts' differences are the sweep."""

    def __init__(self, name: str, drafts: Sequence[Draft], script: Script) -> None:
        self.name, self._draft, self._script = name, drafts[0], script
        self._site: dict[str, str] = {}
        self._site_keys: dict[object, str] = {}
        self._comments: dict[str, str] = {}
        self.to_fill: dict[str, MissingValue] = {}
        every = [{**draft.values, **dict.fromkeys(draft.unknown, MISSING)} for draft in drafts]
        names = list(dict.fromkeys(key for values in every for key in values))
        self._varied = [key for key in names if any(values.get(key) != every[0].get(key) for values in every)]
        self.points = [{key: self._value(key, values.get(key)) for key in self._varied} for values in every]
        self._values = {key: self._value(key, value) for key, value in every[0].items() if self._is_written(key, value)}
        for draft in drafts:
            for key, cause in draft.unknown.items():
                self._leave_missing(key, cause, draft)
        for unknown in self._draft.launch.unknown_lists:
            if unknown.name == self._draft.reader.shape_list:
                model = self._draft.options["model"]
                shape = "The config.json of model.path" if model == presets.ANY_MODEL else f"The shape of model={model}"
                fix = f"{shape} stands in. Import again beside that file, or with --env '{unknown.name}=(...)'."
                self.to_fill[_SHAPE] = MissingValue(_SHAPE, str(unknown.place), f"{unknown.name} {unknown.reason}", fix)

    def shown(self, text: str) -> str:
        """Format a text's unknowns as a plan shows them."""
        return self._script.unknowns.replaced(text, lambda one: f"<{self._site_keys.get(one.name, one.name)}>")

    def experiment(self) -> str:
        draft, values = self._draft, {**self._site, **self._values}
        title = f"{backends.get(draft.launch.backend).title} {draft.version}"
        origin = f"{os.path.basename(self._script.path)}, imported as a run on {title}."
        lines = ["# @package _global_", _comment(origin)]
        if shape := self.to_fill.get(_SHAPE):
            lines.append(_comment(f"{shape.place}: {shape.reason}. The model option gives the shape."))
        lines += ["defaults:", *(f"  - override /{group}: {option}" for group, option in draft.options.items())]
        order = {key: at for at, key in enumerate(keys.FIELDS)}
        for section in _ORDER:
            own = [key for key in values if key.startswith(f"{section}.")]
            own.sort(key=lambda key: order.get(key, math.inf))
            if own:
                lines += ["", *self._lines(keys.nest({key: key for key in own}), values, "")]
        return "\n".join([*lines, ""])

    def sweep(self) -> str | None:
        if not self._varied:
            return None
        axes = {key: list({repr(point[key]): point[key] for point in self.points}.values()) for key in self._varied}
        title = _comment(f"The runs of {os.path.basename(self._script.path)}.")
        lines = [title, "fixed:", f"  experiment: {_yaml(self.name)}"]
        if math.prod(map(len, axes.values())) == len(self.points):
            lines += ["grid:", *(f"  {_yaml(key)}: {_yaml(values)}" for key, values in axes.items())]
        else:
            lines.append("points:")
            for point in self.points:
                first, *rest = (f"{_yaml(key)}: {_yaml(value)}" for key, value in point.items())
                lines += [f"  - {first}", *(f"    {line}" for line in rest)]
        return "\n".join([*lines, ""])

    def _is_written(self, key: str, value: Any) -> bool:
        base = self._draft.base
        if key in self._varied and key not in keys.FIELDS:
            return value is not None or key in base
        if key == "run.steps" and value is None:  # run.epochs clears it.
            return False
        usual = base.get(key, keys.DEFAULTS.get(key))
        return bool(_ALWAYS.fullmatch(key)) or (str(value) != str(usual) if "variables" in key else value != usual)

    def _lines(self, tree: Mapping[str, Any], values: Mapping[str, Any], indent: str) -> Iterator[str]:
        """Yield the YAML lines of a tree, whose leaves are keys of `values`."""
        for name, inner in sorted(tree.items(), key=lambda item: isinstance(item[1], dict)):
            if isinstance(inner, dict):
                yield f"{indent}{_yaml(name)}:"
                yield from self._lines(inner, values, f"{indent}  ")
            else:
                line, comment = f"{indent}{_yaml(name)}: {_yaml(values[inner])}", self._comment_on(inner)
                yield f"{line}  {_comment(comment)}" if comment else line

    def _comment_on(self, key: str) -> str:
        draft, (section, _, rest) = self._draft, key.partition(".")
        backend, value = draft.launch.backend, draft.values.get(key)
        if key in self._comments:
            return self._comments[key]
        if key.split(".", 2)[-1] in draft.refused and section == "native":
            return "No Run key gives this, so `train` refuses it."
        if key in draft.defaulted:
            return f"{backends.get(backend).title}'s default."
        if key in ("model.path", "model.megatron_checkpoint", "model.tokenizer") and value:
            return f"Site value: models.{draft.values['model.name']}.{rest}"
        if key in ("env.train_data", "env.eval_data") and value:
            return f"Site value: backends.{backend}.data.{self.name}.{rest}"
        if key in ("backend.python", "backend.container", "backend.mounts"):
            return f"Site value: backends.{backend}.{rest}"
        return f"Site value: launchers.{draft.options['launcher']}.{rest}" if section == "launcher" else ""

    def _value(self, key: str, value: Any) -> Any:
        is_free_form = key.startswith(("native.", "backend.variables.")) and key not in self._varied
        if value == MISSING or str(value) == str(self._draft.base.get(key)):
            return value

        def written(text: str) -> str:
            parts = re.split(r"(:)", text) if key.endswith("PATH") else [text]
            return "".join(
                self._path(part) if is_free_form and re.fullmatch(r"/[^\0\n]*\w[^\0\n]*", part) else self._filled(part)
                for part in parts
            )

        return map_strings(value, written)

    def _filled(self, text: str) -> str:
        return self._script.unknowns.replaced(literal(text), self._interpolation)

    def _interpolation(self, unknown: Unknown) -> str:
        if unknown.kind == "inherited":
            return f'${{oc.env:{unknown.name},""}}'
        identity = unknown if unknown.kind == "computed" else unknown.name
        key = self._site_key(identity, unknown.name)
        self._site[key], self._comments[key] = MISSING, f"{unknown.place}: {unknown.name} {unknown.reason}."
        self._site_keys.setdefault(unknown.name, key)
        fix = f"Set values.{key.removeprefix('site.')} in the site file, or add {key}=VALUE."
        self.to_fill[key] = MissingValue(key, str(unknown.place), f"{unknown.name} {unknown.reason}", fix)
        return f"${{{key}}}"

    def _path(self, path: str) -> str:
        """Store a path as a site value. Experiments share those, so its key is named after what it holds."""
        *_, folder, name = ["", *filter(None, path.split("/"))]
        key = self._site_key(path, name if len(name) > 8 else f"{folder}_{name}")
        self._site[key] = literal(path)
        return f"${{{key}}}"

    def _site_key(self, identity: object, name: str) -> str:
        if identity not in self._site_keys:
            start = f"site.{re.sub(r'^(?=[0-9]|$)', 'value_', presets.slug(name))}"
            if secrets.refusal(start, "???", ""):
                start += "_value"
            names = itertools.chain([start], (f"{start}_{number}" for number in itertools.count(2)))
            self._site_keys[identity] = next(key for key in names if key not in self._site_keys.values())
        return self._site_keys[identity]

    def _leave_missing(self, key: str, cause: str, draft: Draft) -> None:
        unknown = next(iter(self._script.unknowns.within(cause)), None)
        reason = f"{unknown.name} {unknown.reason}" if unknown else f"It {cause}"
        fix = f"Edit the experiment, or add {key}=VALUE."
        if unknown and unknown in draft.launch.unknown_lists:
            fix = f"Write its arguments in place of that key, or import again with --env '{unknown.name}=(...)'."
        self.to_fill[key] = MissingValue(key, str(unknown.place if unknown else draft.launch.place), reason, fix)
        self._comments[key] = f"{self.to_fill[key].place}: {reason}."


def _comment(text: str) -> str:
    return "# " + "".join(letter if letter.isprintable() else " " for letter in text)


def _yaml(value: Any) -> str:
    """Format a value on one line, so that PyYAML and OmegaConf (which takes more strings for numbers) agree on it."""
    if isinstance(value, list):
        items = (_quoted(item) if re.search(r"[][{},:?]", str(item)) else _yaml(item) for item in value)
        return f"[{', '.join(items)}]"
    if isinstance(value, float):
        return re.sub(r"^(-?\d)e", r"\1.0e", re.sub(r"e([-+])0", r"e\1", repr(value)))
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    is_simple = re.fullmatch(r"[A-Za-z_/$][\w/.,:${}@=+\"~-]*(?<!:)", value, re.ASCII)
    is_bare = is_simple and yaml.safe_load(f"k: {value}") == {"k": value}
    return value if is_bare or value == MISSING else _quoted(value)


def _quoted(text: str) -> str:
    style = "'" if '"' in text and text.isprintable() else '"'
    return yaml.safe_dump(text, default_style=style, width=math.inf, allow_unicode=True).rstrip("\n")
