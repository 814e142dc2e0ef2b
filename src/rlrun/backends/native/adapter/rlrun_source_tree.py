"""Reads a framework's source without running it: its Hydra configs, its dataclasses, and its text."""

from __future__ import annotations

import ast
import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Definition(NamedTuple):
    """A statement at the top of a module."""

    module: str
    node: ast.stmt


class Field(NamedTuple):
    """One field of a dataclass."""

    module: str
    annotation: ast.expr
    default: ast.expr | None


class HydraConfig(NamedTuple):
    """What `@hydra.main` names."""

    folder: Path
    name: str


class SourceTree:
    """Folders that would be on `sys.path`. It records each file that it looks at, or for."""

    def __init__(self, folders: Sequence[str | Path]) -> None:
        self.folders = [Path(folder) for folder in folders]
        self.sources: set[Path] = set()
        self._modules: dict[str, ast.Module] = {}

    @classmethod
    def of(cls, install: dict[str, Any], package: str) -> SourceTree:
        """Open the folders that planning has found, or else those of this interpreter."""
        if "folders" in install:
            return cls(install["folders"])
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(f"No module named {package!r}")
        given = [install.get("checkout"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        return cls([*filter(None, given), Path(spec.origin).absolute().parents[1]])

    def path(self, name: str) -> Path | None:
        """Find a file or a folder by its path inside the tree."""
        return next((folder / name for folder in self.folders if (folder / name).exists()), None)

    def file(self, module: str) -> Path | None:
        """Find a module, or a script."""
        if module.endswith(".py"):
            return self.path(module)
        stem = module.replace(".", "/")
        return self.path(f"{stem}/__init__.py") or self.path(f"{stem}.py")

    def read(self, file: Path | None) -> str:
        if file is None:
            return ""
        self.sources.add(file)
        return file.read_text(encoding="utf-8-sig", errors="replace")

    def text(self, *patterns: str) -> str:
        """Return the code of the files that match, without its comment lines."""
        # Of two copies of a package, Python takes the first.
        packages = ((self.path(f"{pattern.partition('/')[0]}/__init__.py"), pattern) for pattern in patterns)
        files = [file for init, pattern in packages if init for file in sorted(init.parents[1].glob(pattern))]
        self.sources.update(file.parent for file in files)  # A new file changes its folder's stamp.
        return re.sub(r"(?m)^\s*#.*", "", "\n".join(map(self.read, dict.fromkeys(files))))

    def module(self, name: str) -> ast.Module:
        """Parse a module. One that is not in the tree is empty."""
        if name not in self._modules:
            file = self.file(name)
            self._modules[name] = ast.parse(self.read(file), str(file))
        return self._modules[name]

    def find(self, module: str, name: str, seen: tuple[str, ...] = ()) -> Definition | None:
        """Find what a name means in a module, through its imports."""
        if module in seen:
            return None
        for node in reversed(self.module(module).body):
            if name in _names_defined(node):
                return Definition(module, node)
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                if alias.name == "*" or (alias.asname or alias.name) == name:
                    inner = name if alias.name == "*" else alias.name
                    if found := self.find(self._imported(module, node), inner, (*seen, module)):
                        return found
        return None

    def fields(self, module: str, name: str) -> dict[str, Field]:
        """List a class's fields, with those of its bases. A class that is not in the tree has none."""
        found = self.find(module, name)
        if found is None or not isinstance(found.node, ast.ClassDef):
            return {}
        fields: dict[str, Field] = {}
        for base in reversed(found.node.bases):
            if isinstance(base, ast.Name) and (found.module, base.id) != (module, name):
                fields |= self.fields(found.module, base.id)
        for node in found.node.body:
            is_field = isinstance(node, ast.AnnAssign) and "ClassVar" not in ast.unparse(node.annotation)
            if is_field and isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                fields[node.target.id] = Field(found.module, node.annotation, node.value)
        return fields

    def hydra_config(self, entrypoint: str, path: str | None = None, name: str | None = None) -> HydraConfig | None:
        """Find the config that Hydra's two flags name, or else the entry point's `@hydra.main`, if it is there."""
        file = self.file(entrypoint)
        for call in ast.walk(self.module(entrypoint)):
            if file and isinstance(call, ast.Call) and ast.unparse(call.func) == "hydra.main":
                given = dict(zip(("config_path", "config_name"), call.args, strict=False))
                given |= {str(keyword.arg): keyword.value for keyword in call.keywords}
                path = path or getattr(given.get("config_path"), "value", None)
                name = name or getattr(given.get("config_name"), "value", None)
                if isinstance(path, str) and isinstance(name, str):
                    config = HydraConfig((file.parent / path).resolve(), name.removesuffix(".yaml"))
                    return config if (config.folder / f"{config.name}.yaml").is_file() else None
        return None

    def compose(self, config: HydraConfig, overrides: Sequence[str] = ()) -> Any:
        """Compose a config. Its search path is given as folders, since Hydra would import a `pkg://` entry."""
        from hydra import compose, initialize_config_dir
        from omegaconf import OmegaConf

        primary = OmegaConf.load(config.folder / f"{config.name}.yaml")
        entries = (str(entry).partition("://") for entry in OmegaConf.select(primary, "hydra.searchpath") or ())
        found = (self.path(path.replace(".", "/") if kind == "pkg" else path or kind) for kind, _, path in entries)
        folders = list(filter(None, found))
        for folder in (config.folder, *folders):
            self.sources.update([folder, *folder.rglob("*.yaml")])
        search_path = [f"hydra.searchpath={[f'file://{folder}' for folder in folders]}"]
        with initialize_config_dir(str(config.folder), version_base=None):
            return compose(config.name, overrides=[*search_path, *overrides])

    def _imported(self, module: str, node: Any) -> str:
        if not node.level:
            return str(node.module)
        file = self.file(module)
        package = module if file and file.name == "__init__.py" else module.rpartition(".")[0]
        return ".".join(filter(None, [package.rsplit(".", node.level - 1)[0], node.module]))


def literal(default: ast.expr | None) -> Any:
    """Return a field's default if it is written out, also inside `field(...)`. Any other is None."""
    if isinstance(default, ast.Call) and ast.unparse(default.func).endswith("field"):
        default = next((word.value for word in default.keywords if word.arg in ("default", "default_factory")), None)
    try:
        value = ast.literal_eval(default.body if isinstance(default, ast.Lambda) else default or "None")
    except (ValueError, TypeError):
        return None
    if isinstance(value, dict | set):
        return None
    return list(value) if isinstance(value, tuple) else value


def values(config: Any) -> Iterator[tuple[str, Any, Any]]:
    """List a config section's names, each with its value as written and as resolved, which is None if that fails."""
    from omegaconf import OmegaConf

    written: Any = OmegaConf.to_container(config)
    return ((str(name), text, _resolved(config, name)) for name, text in written.items())


def _resolved(config: Any, name: str) -> Any:
    from omegaconf.errors import OmegaConfBaseException

    try:
        return config[name]
    except OmegaConfBaseException:  # It is missing, or needs a resolver or a variable of the framework's.
        return None


def _names_defined(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        return [node.name]
    if isinstance(node, ast.Assign):
        return [target.id for target in node.targets if isinstance(target, ast.Name)]
    return []
