"""Runs a SkyRL entry point as Python would, with rlrun's additions to whatever trainer it builds.

    python rlrun_skyrl.py -m MODULE ARGUMENT...
    python rlrun_skyrl.py SCRIPT ARGUMENT...

SkyRL builds its trainer in a Ray task, on any node. Each task that the entry point defines therefore brings the
additions along, and passes on those for the GPU workers. Nothing is imported earlier than the entry point imports it.
"""

from __future__ import annotations

import functools
import glob
import importlib
import importlib.util
import inspect
import json
import os
import runpy
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))
_TRAINER_MODULES = ("skyrl.train.trainer", "skyrl_train.trainer")
_WORKER_MODULE = "skyrl.backends.skyrl_train.workers.worker"
_DATA_FILES = ("train.jsonl", "eval.jsonl")
_VARIABLES = "RLRUN_SKYRL_"


def main() -> None:
    is_module = sys.argv[1] == "-m"
    sys.argv = sys.argv[2 if is_module else 1 :]
    entrypoint = sys.argv[0]
    if sys.path[0] == os.path.realpath(FOLDER):  # Not so under PYTHONSAFEPATH.
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(entrypoint))
    sys.path.append(FOLDER)
    options = {name.removeprefix(_VARIABLES): text for name, text in os.environ.items() if name.startswith(_VARIABLES)}
    extend_trainers(options)
    _after_import("ray", lambda ray: _extend_tasks(ray, options))
    if is_module:
        runpy.run_module(entrypoint, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(entrypoint, run_name="__main__")


def extend_trainers(options: Mapping[str, str]) -> None:
    def extend(module: Any) -> None:
        importlib.import_module("rlrun_skyrl_trainer").extend(module.RayPPOTrainer, options)

    for name in () if "LEAVE_TRAINER" in options else _TRAINER_MODULES:
        _after_import(name, extend)
    _after_import("datasets", _keep_dates_as_text)
    _after_import("vllm_router.router_args", _restore_router_field)
    if "LEAVE_WORKERS" not in options:
        _after_import(_WORKER_MODULE, _extend_workers)


def _restore_router_field(module: Any) -> None:
    """Restore a field that SkyRL 0.4.0 reads for a line of its log, and that vllm-router 0.1.15 removed."""
    module.RouterArgs.pd_disaggregation = False


def _extend_workers(module: Any) -> None:
    init_model = module.PPORayActorGroup.async_init_model

    def extend(worker: Any) -> None:  # Ray sends a local function by value.
        sys.path.append(FOLDER)
        importlib.import_module("rlrun_skyrl_worker").keep_embeddings_tied()

    @functools.wraps(init_model)
    def extend_and_init_model(group: Any, *args: Any, **kwargs: Any) -> Any:
        importlib.import_module("ray").get([actor.__ray_call__.remote(extend) for actor in group._actor_handlers])
        return init_model(group, *args, **kwargs)

    module.PPORayActorGroup.async_init_model = extend_and_init_model


def _keep_dates_as_text(datasets: Any) -> None:
    """Keep strings as strings. Arrow reads a JSON column as timestamps if each value looks like a date."""
    load = datasets.load_dataset
    files = {glob.escape(path): path for path in (os.path.join(FOLDER, name) for name in _DATA_FILES)}

    @functools.wraps(load)
    def load_as_written(*args: Any, **kwargs: Any) -> Any:
        splits, path = load(*args, **kwargs), files.get(str(kwargs.get("data_files")))
        if path and isinstance(splits, dict) and "timestamp" in str(splits["train"].features):
            with open(path, "rb") as lines:
                splits["train"] = datasets.Dataset.from_list([json.loads(line) for line in lines])
        return splits

    datasets.load_dataset = load_as_written


def _extend_tasks(ray: Any, options: Mapping[str, str]) -> None:
    remote = ray.remote

    def extended(target: Any) -> Any:
        # Ray treats generators and coroutines differently, and a wrapper would hide what they are.
        is_special = inspect.isgeneratorfunction(target) or inspect.iscoroutinefunction(target)
        if not inspect.isfunction(target) or is_special or str(target.__module__).startswith("ray."):
            return target

        @functools.wraps(target)
        def task(*args: Any, **kwargs: Any) -> Any:
            if FOLDER not in sys.path:
                sys.path.append(FOLDER)
            importlib.import_module("rlrun_skyrl").extend_trainers(options)
            return target(*args, **kwargs)

        return task

    @functools.wraps(remote)
    def remote_with_additions(*targets: Any, **resources: Any) -> Any:
        if targets:
            return remote(*map(extended, targets), **resources)
        return lambda target: remote(**resources)(extended(target))

    ray.remote = remote_with_additions


def _after_import(name: str, then: Callable[[Any], None]) -> None:
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, then))


class _ImportWatcher:
    """A meta path finder that calls a function once a module has been imported."""

    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name, self._then, self._is_searching = name, then, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_tell(module: Any) -> None:
            execute(module)
            if module.__name__ == name:  # A loader may serve several modules.
                self._then(module)

        spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec


if __name__ == "__main__":
    main()
