"""Changes a module as soon as it is imported, so that a process which never needs it does not pay for it."""

import functools
import importlib.machinery
import sys

_PATCHES = {}


def after(name):
    """A decorator for a function that takes the module."""

    def register(patch):
        if name in sys.modules:
            patch(sys.modules[name])
        else:
            _PATCHES.setdefault(name, []).append(patch)
        return patch

    return register


def giving(value):
    return lambda *_, **__: value


def log_probs_in_fp32(module):
    """As flash-attn's kernel gives them on a GPU. The fallback of verl and SkyRL rounds them to bf16."""
    compute = module.logprobs_from_logits_v2
    module.logprobs_from_logits_v2 = lambda logits, labels: compute(logits.float(), labels)


class _Finder:
    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _PATCHES else None
        if spec:
            spec.loader.exec_module = functools.partial(_execute_and_patch, spec.loader.exec_module)
        return spec


def _execute_and_patch(execute, module):
    execute(module)
    for patch in _PATCHES[module.__name__]:
        patch(module)


sys.meta_path.insert(0, _Finder())
