"""Packages that Megatron and its Bridge import, but that need a GPU or serve other kinds of model."""

import importlib.abc
import importlib.machinery
import types
from unittest import mock

_OF_BRIDGE = ("transformer_engine", "modelopt", "nvidia_resiliency_ext")
_OF_BRIDGE += ("diffusers", "torchvision", "webdataset", "megatron.energon")


def unchanged(function=None, *_, **__):
    """A decorator, with arguments or without."""
    return function if callable(function) else unchanged


class Triton(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Its decorators run. A kernel that is launched fails, where a mock would compute nothing."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "triton" and not name.startswith("triton.backends"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        module = mock.MagicMock(name=spec.name)
        module.__name__, module.__path__, module.__spec__, module.__version__ = spec.name, [], spec, "3.9.0"
        module.jit, module.autotune, module.heuristics = unchanged, unchanged, lambda *_, **__: unchanged
        return module

    def exec_module(self, module):
        pass


class _Anything(type):
    """A class that can be called or derived from, and whose attributes are such classes too."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {"__init__": lambda *_, **__: None})


class _Empty(types.ModuleType):
    __getattr__ = _Anything.__getattr__


def import_for_bridge(name, globals=None, locals=None, fromlist=(), level=0, *, usual=__import__):  # noqa: A002
    """Only Bridge is told that they are there: Megatron and transformers would try to use them."""
    is_bridge = (globals or {}).get("__name__", "").startswith("megatron.bridge")
    if is_bridge and not level and name.startswith(_OF_BRIDGE):
        return _Empty(name)
    return usual(name, globals, locals, fromlist, level)
