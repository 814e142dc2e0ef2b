"""Lets Megatron's parser and validators run on a login node. It stubs only what is absent."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
import typing
import warnings
from typing import Any
from unittest import mock

HOPPER = 9


class _AbsentTriton(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An importer of mock triton modules. Megatron imports triton undeclared, and only runs its decorators here."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] == "triton" and not name.startswith("triton.backends"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Any:
        module = mock.MagicMock(name=spec.name)
        module.__name__, module.__path__, module.__spec__, module.__version__ = spec.name, [], spec, "3.9.0"
        return module

    def exec_module(self, module: types.ModuleType) -> None:
        pass


def has(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None


def prepare() -> None:
    if sys.version_info < (3, 12):  # Megatron declares 3.12, and uses two things of it.
        _replace(warnings, warn=lambda *_, **__: None)
        _replace(typing, override=lambda method: method)
    import torch
    import torch._dynamo  # It has to see the truth about triton first.

    _replace(torch, compile=lambda function=None, **_: function or (lambda later: later))
    if not has("triton"):
        sys.meta_path.append(_AbsentTriton())
    from megatron.core.models.common.embeddings import rope_utils

    # Without Transformer Engine's kernels, every model with rotary positions would be refused.
    if rope_utils.fused_apply_rotary_pos_emb is None:
        _replace(rope_utils, fused_apply_rotary_pos_emb=mock.Mock(), fused_apply_rotary_pos_emb_thd=mock.Mock())
    if not torch.cuda.is_available():
        _replace(
            torch.cuda,
            get_device_properties=lambda *_, **__: types.SimpleNamespace(major=HOPPER, minor=0),
            get_device_capability=lambda *_, **__: (HOPPER, 0),
        )


def _replace(module: types.ModuleType, **attributes: Any) -> None:
    vars(module).update(attributes)
