"""The available config files, and which of them a choice of options selects.

Hydra resolves the defaults lists. Its repository classes are used directly, and only here, because
`hydra.compose` keeps global state, ranks a user's folder below the packaged one, and forgets which
file set which key. The tests hold the result equal to `hydra.compose`.
"""

from __future__ import annotations

import itertools
import os
import re
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra.core.default_element import ResultDefault
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override, OverrideType, ValueType
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlrun.config import gpus, keys
from rlrun.config.layers import Layer, Rank
from rlrun.config.yaml_file import YamlFile, read_yaml
from rlrun.findings import RlrunError, did_you_mean, error

SWEEP = "sweep"
"""The one group whose files hold overrides, not settings; `sweep/file.py` reads them."""
_REQUIRED_GROUPS = ("model", "algorithm", "env", "hardware", "backend", "launcher")
GROUPS = (*_REQUIRED_GROUPS, "experiment", SWEEP)
OVERLAYS = {"model_env": ("model", "env"), "model_hardware": ("model", "hardware")}
PRIMARY = "config"
SUFFIXES = (".yaml", ".yml")


def presets_root() -> Path:
    """Return the folder of `conf`, `launchers` and `sweeps`: inside an installed package, or a checkout's root."""
    package = Path(__file__).parents[1]
    return package / "_presets" if (package / "_presets").is_dir() else package.parents[1]


def _find_project() -> Path:
    """Return the nearest folder from here upwards with a `conf` of rlrun's, within the repository and the home."""
    here = Path.cwd()
    for depth, folder in enumerate([here, *here.parents]):
        if depth and folder.stat().st_mode & stat.S_IWOTH:  # Anyone could have put a conf in /tmp.
            break
        has_groups = any(os.path.isdir(folder / "conf" / group) for group in (*GROUPS, *OVERLAYS))
        if has_groups or (not depth and os.path.isdir("conf")):
            return Path(*[".."] * depth)
        if os.path.exists(folder / ".git") or folder == Path.home():
            break
    return Path()


@dataclass
class _Loaded(ConfigResult):
    """A file as Hydra sees it, and its settings as plain data, which is much faster to build."""

    settings: Mapping[Any, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, file: YamlFile, provider: str, path: str) -> _Loaded:
        # Hydra needs only `defaults`, but warns of a primary config that has settings and no `_self_`.
        is_primary = Path(path).stem == PRIMARY
        shown = {key: value for key, value in file.content.items() if is_primary or key == "defaults"}
        settings = {key: value for key, value in file.content.items() if key != "defaults"}
        return cls(provider, path, OmegaConf.create(shown), {"package": file.package}, settings=settings)


class _Folder(ConfigSource):
    """A folder of config files, some of whose groups may lie elsewhere."""

    def __init__(
        self, root: Path, rank: Rank, elsewhere: Mapping[str, Path] | None = None, *, is_built_in: bool = False
    ) -> None:
        super().__init__(rank.name, f"file://{root}")
        self.root, self.rank, self._elsewhere, self._is_built_in = root, rank, elsewhere or {}, is_built_in

    @property
    def project(self) -> Path:
        """What relative paths in its files start from."""
        is_beside_the_data = self.root.resolve() == Path.cwd() and self.root.resolve().name != "conf"
        return Path() if is_beside_the_data else Path(os.path.abspath(self.root)).parent

    @staticmethod
    def scheme() -> str:
        return "file"

    def file(self, config_path: str) -> Path | None:
        path = self._path(config_path)
        names = [path] if path.suffix in SUFFIXES else [Path(f"{path}{suffix}") for suffix in SUFFIXES]
        return next((name for name in names if os.path.isfile(name)), None)

    def load_config(self, config_path: str) -> ConfigResult:
        path = self.file(config_path)
        assert path is not None
        return _Loaded.of(read_yaml(path, is_built_in=self._is_built_in), self.provider, str(path))

    def is_group(self, config_path: str) -> bool:
        return os.path.isdir(self._path(config_path))

    def is_config(self, config_path: str) -> bool:
        return self.file(config_path) is not None

    def available(self) -> bool:
        return self.root.is_dir()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        files = self._path(config_path).iterdir()
        return sorted(file.stem for file in files if file.suffix in SUFFIXES and not file.name.startswith("."))

    def _path(self, config_path: str) -> Path:
        group, _, rest = config_path.partition("/")
        return self._elsewhere[group] / rest if group in self._elsewhere else self.root / config_path


class _SpeltHardware(_Folder):
    """The options of `hardware=` that need no file, such as `3x8h200`. A file of that name comes first."""

    def __init__(self) -> None:
        super().__init__(Path(os.devnull), Rank.PACKAGED)

    def load_config(self, config_path: str) -> ConfigResult:
        name = config_path.removesuffix(".yaml").replace("/", "=")
        return _Loaded.of(YamlFile(_spelt(config_path) or {}, package=None), self.provider, name)

    def is_config(self, config_path: str) -> bool:
        return _spelt(config_path) is not None


class _Repository(ConfigRepository):
    """Hydra's repository over rlrun's folders, which reads each file once."""

    def __init__(self, folders: Sequence[_Folder]) -> None:
        self.sources = list(folders)
        self._loaded: dict[str, ConfigResult | None] = {}
        self.last_asked = PRIMARY

    def load_config(self, config_path: str) -> ConfigResult | None:
        self.last_asked = config_path
        if config_path not in self._loaded:
            self._loaded[config_path] = super().load_config(config_path)
        return self._loaded[config_path]


class Catalog:
    """The config groups and their options, from the user's, the packaged and the plug-ins' folders."""

    def __init__(
        self, user_folders: Sequence[Path] = (), plugin_folders: Sequence[Path] = (), sweeps: Path | None = None
    ) -> None:
        """Order the folders. Earlier user folders shadow later ones, and all of them shadow the packaged files."""
        root = presets_root()
        self._folders = [_Folder(folder, Rank.USER) for folder in user_folders]
        if sweeps:
            self._folders.append(_Folder(Path(os.devnull), Rank.USER, {SWEEP: sweeps}))  # It holds no other group.
        elsewhere = {"launcher": root / "launchers", SWEEP: root / "sweeps"}
        self._folders.append(_Folder(root / "conf", Rank.PACKAGED, elsewhere, is_built_in=True))
        self._folders += [_Folder(folder, Rank.PACKAGED) for folder in plugin_folders]
        self._repository = _Repository([*self._folders, _SpeltHardware()])

    @classmethod
    def discover(cls, config_dirs: Sequence[str] = (), plugin_folders: Sequence[Path] = ()) -> Catalog:
        """Search the folders that were named, then the project's `conf`, and for sweeps its `sweeps`."""
        folders = [Path(os.path.expanduser(name)) for name in config_dirs]
        for folder in folders:
            if not folder.is_dir():
                raise RlrunError(error("no-config-dir", f"--config-dir {folder} is not a folder."))
        project = _find_project()
        folders += [project / "conf"] if (project / "conf").is_dir() else []
        own = [folder for folder in folders if folder.resolve() != (presets_root() / "conf").resolve()]
        return cls(own, plugin_folders, project / "sweeps")

    def is_group(self, name: str) -> bool:
        return name in GROUPS or (name.isidentifier() and self._repository.group_exists(name))

    def options(self, group: str) -> list[str]:
        return self._repository.get_group_options(group)

    def file(self, config_path: str) -> Path | None:
        return next(filter(None, (folder.file(config_path) for folder in self._folders)), None)

    def require(self, group: str, option: str, where: str = "") -> Path:
        path = None if re.search(r"(^|/)[./]|/$", option) else self.file(f"{group}/{option}")
        if path is None:
            raise self._no_such_option(group, option, where)
        return path

    def check(self, group: str, option: str, where: str = "") -> None:
        if not _spelt(f"{group}/{option}"):
            self.require(group, option, where)

    def summary(self, group: str, option: str) -> str:
        """Return the first comment of an option's file."""
        path = self.file(f"{group}/{option}")
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if path else []
        comments = (line.lstrip("# ") for line in lines if line.startswith("#") and "@package" not in line)
        return next(comments, "")

    def layers(self, choices: Mapping[str, str]) -> list[Layer]:
        """Return the selected files, in the order in which they apply."""
        choices = _options_among(choices)
        for group, option in choices.items():
            self.check(group, option)
        found = self._defaults(choices)
        selected, chosen = found.defaults, found.overrides.known_choices
        if inherited := self._inherited_overlays(selected, chosen):
            selected = self._defaults({**inherited, **choices}).defaults
        labels = {
            f"{group}.name": chosen[group] for group in GROUPS if f"{group}.name" in keys.FIELDS and chosen.get(group)
        }
        layers = [
            Layer(Rank.PACKAGED, "from the option's name", labels),
            *(layer for default in selected for layer in self._layers_of(default)),
        ]
        if "backend" in choices and any(layer.backend_keys for layer in layers):
            others = {group: option for group, option in choices.items() if group != "backend"}
            implied, usual = (self._defaults(given).overrides.known_choices["backend"] for given in (others, {}))
            if implied not in (choices["backend"], usual):
                layers = [layer.without_backend_keys() for layer in layers]
        # An algorithm that the user names beats the loss that an experiment came with.
        return sorted(layers, key=lambda layer: (layer.rank, layer.group == "algorithm" and "algorithm" in choices))

    def is_inherited(self, group: str, choices: Mapping[str, str]) -> bool:
        """Tell whether the group's option is only rlrun's default, or that of a packaged model."""
        chooser = self._defaults(_options_among(choices)).overrides.override_metadata.get(group)
        path = (chooser and chooser.containing_config_path) or PRIMARY
        loaded = self._repository.load_config(path)
        is_packaged = loaded is not None and Rank[loaded.provider] == Rank.PACKAGED
        return is_packaged and (path == PRIMARY or path.startswith("model/"))

    def _defaults(self, choices: Mapping[str, str | list[str]]) -> DefaultsList:
        try:
            primary = self._repository.load_config(PRIMARY)
            declared = {getattr(entry, "group", None) for entry in (primary and primary.defaults_list) or []}
            if missing := [group for group in _REQUIRED_GROUPS if group not in declared]:
                fix = "If it belongs to another project, run from another folder."
                message = (
                    f"{self.file(PRIMARY)} replaces rlrun's config.yaml, but selects no {', '.join(missing)}. {fix}"
                )
                raise RlrunError(error("bad-defaults", message))
            overrides = [
                Override(
                    OverrideType.CHANGE if group in declared else OverrideType.ADD, group, ValueType.ELEMENT, option
                )
                for group, option in choices.items()
            ]
            return create_defaults_list(self._repository, PRIMARY, overrides, prepend_hydra=False, skip_missing=False)
        except MissingConfigException as problem:
            group, _, option = str(problem.missing_cfg_file).rpartition("/")
            parent = str(problem).split("'")[1] if str(problem).startswith("In '") else PRIMARY
            raise self._no_such_option(group, option, f" (in {self.file(parent)})") from problem
        except RecursionError as problem:
            path = self.file(self._repository.last_asked)
            fix = "To extend an option, give your file another name; to replace it, drop it from `defaults`."
            raise RlrunError(error("bad-defaults", f"{path} includes itself. {fix}")) from problem
        except (HydraException, OmegaConfBaseException, ValueError) as problem:
            cause = " ".join(str(problem).split())
            named = re.search(r"[Ii]n '?([^\s':,]+)", cause)
            path = self.file(named[1]) if named else None
            where = f" (in {path})" if path else ""
            raise RlrunError(error("bad-defaults", f"A `defaults` list is wrong{where}. {cause}")) from problem

    def _inherited_overlays(
        self, selected: Sequence[ResultDefault], chosen: Mapping[str, str | None]
    ) -> dict[str, list[str]]:
        """Return the overlays that options inherit from the options that they extend."""
        paths = [str(default.config_path).partition("/") for default in selected]
        inherited = {}
        for overlay, groups in OVERLAYS.items():
            ancestors = [[option for folder, _, option in paths if folder == group] for group in groups]
            names = ["_".join(pair) for pair in itertools.product(*ancestors)]
            existing = [name for name in names if self.file(f"{overlay}/{name}")]
            if overlay in chosen and existing not in ([], [chosen[overlay]]):
                inherited[overlay] = existing
        return inherited

    def _layers_of(self, default: ResultDefault) -> list[Layer]:
        config_path, package = str(default.config_path), default.package or ""
        loaded = self._repository.load_config(config_path)
        assert isinstance(loaded, _Loaded)
        values = _values(loaded.settings, package, loaded.path)
        layer = Layer(Rank[loaded.provider], f"in {loaded.path}", values, config_path.rpartition("/")[0])
        if layer.rank == Rank.USER:
            layer = replace(layer, base=next(one.project for one in self._folders if one.file(config_path)))
        shadowed = (folder.file(config_path) for folder in self._folders if folder.rank == Rank.PACKAGED)
        original = next(filter(None, shadowed), None) if layer.rank != Rank.PACKAGED else None
        if original is None:
            return [layer]
        # In a copy of a packaged file, only the edits rank as the user's; overlays still override the rest.
        before = _values(read_yaml(original).content, package, str(original))
        edited = {key: value for key, value in values.items() if key not in before or before[key] != value}
        kept = {key: value for key, value in values.items() if key not in edited}
        return [replace(layer, rank=Rank.PACKAGED, values=kept), replace(layer, values=edited)]

    def unused_overlays(self) -> list[Path]:
        """Return the user's overlay files that no pair of options would ever select."""
        unused = []
        for overlay, groups in OVERLAYS.items():
            own = [f for f in self._folders if f.rank == Rank.USER and f.is_group(overlay)]
            pairs = {"_".join(pair) for pair in itertools.product(*map(self.options, groups))} if own else set()
            names = [(folder, name) for folder in own for name in folder.list(overlay, None) if name not in pairs]
            spelt = {
                name for _, name in names for first in self.options(groups[0]) if _is_spelt(name, first, groups[1])
            }
            unused += [folder.file(f"{overlay}/{name}") for folder, name in names if name not in spelt]
        return list(filter(None, unused))

    def _no_such_option(self, group: str, option: str, where: str) -> RlrunError:
        options, (parent, _, inner) = self.options(group), group.rpartition("/")
        listing = f" The options are {', '.join(options)}." if options else ""
        if group == "hardware" and (advice := gpus.hint_for(option)):
            return RlrunError(error("unknown-option", f"{group}={option} is not an option{where}.{advice}", group))
        if group == "hardware":
            listing += " So is any NODESxGPUS and a kind of GPU, as in 3x8h200."
        if parent and inner in GROUPS:
            listing = f" To choose another group's option, write `- override /{inner}: {option}`."
        elif where == "":
            listing += " Any other is model=hf model.path=NAME." if group == "model" else ""
            listing += f" Your own go in conf/{group}/, or in that folder under --config-dir."
        # Another number is another model, or another machine, and no slip of the keyboard.
        digits = re.sub(r"\D", "", option)
        alike = [one for one in options if re.sub(r"\D", "", one).endswith(digits)]
        hint = did_you_mean(option, alike, f"{group}=")
        return RlrunError(error("unknown-option", f"{group}={option} is not an option{where}.{hint}{listing}", group))


def _spelt(config_path: str) -> dict[str, Any] | None:
    group, _, option = config_path.removesuffix(".yaml").partition("/")
    return gpus.hardware_of(option) if group == "hardware" else None


def _is_spelt(overlay: str, first: str, group: str) -> bool:
    return overlay.startswith(f"{first}_") and _spelt(f"{group}/{overlay.removeprefix(f'{first}_')}") is not None


def _options_among(choices: Mapping[str, str]) -> dict[str, str]:
    return {
        group: option
        for group, option in choices.items()
        if group != SWEEP and (group, option) != ("experiment", "null")
    }


def _values(content: Mapping[Any, Any], package: str, path: str) -> dict[str, Any]:
    if not content:
        return {}
    values: dict[str, Any] = {}
    for key, value in keys.flatten(content, package):
        if key in values:
            raise RlrunError(error("bad-yaml", f"{path} sets {key} twice.", key))
        # A section whose lines are all commented out reads as null.
        if value is not None or not keys.is_section(key):
            values[key] = value
    return values
