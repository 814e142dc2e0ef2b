"""slime's flags as its source declares them, and for `rlrun doctor` and `--deep` as its own parsers have them.

slime hands its command line to several parsers in turn, and each ignores what it does not know. Watching them at work
finds them all, however a version or a fork arranges them.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import enum
import functools
import importlib
import inspect
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from rlrun_argparse import MEGATRON_ARGUMENTS, Entries, fingerprint, read_flags
from rlrun_source_tree import SourceTree

RECORDED_VERSION, RECORDED_FLAGS = "0.3.1", "f74adb343731fe2c"
OWN_ENTRY_POINTS = ("train.py", "train_async.py")
FLAG_MODULES = (
    *("slime.utils.arguments", "slime.backends.sglang_utils.arguments"),
    *(MEGATRON_ARGUMENTS, "sglang.srt.server_args", "sglang_router.router_args"),
)
HOPPER = 9

_KINDS: Mapping[object, str] = {int: "int", float: "float", json.loads: "json"}


class _SeenAll(BaseException):
    """The main parser comes last, and would exit for want of its required flags."""


def read(install: dict[str, Any]) -> dict[str, Any]:
    tree, entrypoint = SourceTree.of(install, "slime"), install.get("entrypoint")
    file = tree.file(FLAG_MODULES[0])
    own = _own_flags(tree)
    if file is None or "rollout-batch-size" not in own:
        raise FileNotFoundError("slime/utils/arguments.py does not declare its flags")
    megatrons = {name: [entry[0], None, *entry[2:]] for name, entry in read_flags(tree, MEGATRON_ARGUMENTS).items()}
    # Unless it has this flag, it builds its parser in some other way.
    unread = ["@sglang_unread"] if "hidden-size" in megatrons else ["@sglang_unread", "@megatron_unread"]
    added = read_flags(tree, entrypoint or OWN_ENTRY_POINTS[0])
    others = {
        name.replace("_", "-"): ["any"] for name in tree.fields("slime.backends.fsdp_utils.arguments", "FSDPArgs")
    }
    features = {name: ["feature"] for name in (*unread, *_features(tree))}
    tree.sources.add(file.parents[2] / "setup.py")
    return {
        "version": _version(file.parents[2]),
        "keys_version": _release(own),
        "tables": {"any": others | megatrons | added | own | features | _graders(tree)},
        "entrypoint": entrypoint if added else None,
        "sources": sorted(map(str, tree.sources)),
    }


def _own_flags(tree: SourceTree) -> Entries:
    return read_flags(tree, FLAG_MODULES[1], FLAG_MODULES[0])


def _release(own: Entries) -> str:
    return RECORDED_VERSION if fingerprint(own) == RECORDED_FLAGS else "unverified"


def _features(tree: SourceTree) -> Iterator[str]:
    """List what an older tree does otherwise than the recorded one. `versions.py` says what each means."""
    trainer, loop = tree.text("slime/backends/megatron_utils/*.py"), tree.read(tree.path(OWN_ENTRY_POINTS[0]))
    found = {
        "@only_megatron_weights": "load_checkpoint" in trainer and not re.search("_checkpoint_hf|hf_weights", trainer),
        "@plain_top_p": trainer and "top_p" not in trainer,
        "@prints_metrics": re.search(r'print\(f"(\{role_tag\})?step \{', trainer),
        "@no_last_save": "% args.save_interval" in loop and "num_rollout - 1" not in loop,
        "@always_trains": "args.num_rollout" in loop and "num_rollout == 0" not in loop,
        "@no_asynchronous_rollout": trainer and not tree.file("slime.rollout.fully_async_rollout"),
    }
    return (name for name, is_so in found.items() if is_so)


def _graders(tree: SourceTree) -> Entries:
    names = re.findall(r"""rm_type == ["'](\w+)""", tree.text("slime/rollout/rm_hub/__init__.py"))
    return {"@graders": ["feature", None, names]}


def describe(install: Mapping[str, Any]) -> dict[str, Any]:
    arguments = _import_arguments()
    with _watching([], stop_at="--rollout-batch-size") as actions, contextlib.suppress(_SeenAll):
        arguments.parse_args()
    root = Path(str(arguments.__file__)).parents[2]
    tree = SourceTree([root])
    flags = {flag.removeprefix("--"): _entry(action) for flag, action in actions.items()}
    features = {name: ["feature"] for name in _features(tree)} | _graders(tree)
    modules = filter(None, map(sys.modules.get, FLAG_MODULES))
    return {
        "version": _version(root),
        "keys_version": _release(_own_flags(tree)),
        "tables": {"any": flags | features},
        "sources": [*(module.__file__ for module in modules), *sorted(map(str, tree.sources))],
    }


def parse(case: Mapping[str, Any]) -> list[str]:
    words = _with_stand_in_paths(case["args"])
    if "--rollout-external-engine-addrs" in words:
        raise NotImplementedError("slime's parser would contact the external engines")
    arguments = _import_arguments()
    if os.path.isdir(case["directory"]):  # Relative paths start there.
        os.chdir(case["directory"])
    with _watching(words) as actions:
        args = arguments.parse_args()
    _configure_model(args)
    if case["entrypoint"] not in OWN_ENTRY_POINTS:
        return []
    given = (word.partition("=")[0] for word in words if word.startswith("--"))
    return [f"No parser of slime's has {flag}, so it is dropped." for flag in given if flag not in actions]


@functools.cache
def _import_arguments() -> ModuleType:
    os.environ["HF_HUB_OFFLINE"] = "1"
    arguments = importlib.import_module("slime.utils.arguments")
    if torch := sys.modules.get("torch"):  # Megatron's validator asks for the GPU's generation.
        torch.cuda.get_device_properties = lambda *_, **__: SimpleNamespace(major=HOPPER, minor=0)
        torch.cuda.get_device_capability = lambda *_, **__: (HOPPER, 0)
    # Each parser reads the same source files for its help.
    mock.patch.object(inspect, "getsource", functools.cache(inspect.getsource)).start()
    return arguments


@contextlib.contextmanager
def _watching(words: Sequence[str], stop_at: str | None = None) -> Iterator[dict[str, argparse.Action]]:
    """Make `words` the command line, and collect the flags of each parser that reads it."""
    actions: dict[str, argparse.Action] = {}
    parse_known_args = argparse.ArgumentParser.parse_known_args

    def watched(parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        flags = parser._option_string_actions
        actions.update({flag: flags[flag] for flag in flags if flag.startswith("--") and flag != "--help"})
        if stop_at in flags:
            raise _SeenAll
        return parse_known_args(parser, *args, **kwargs)

    watch = mock.patch.object(argparse.ArgumentParser, "parse_known_args", watched)
    with watch, mock.patch.object(sys, "argv", ["train.py", *words]):
        yield actions


def _entry(action: argparse.Action) -> list[Any]:
    """Describe a flag as rlrun's key tables do."""
    if action.nargs in (0, "?"):
        return ["bool" if action.nargs == 0 else "any"]
    kind = _KINDS.get(action.type, "str")
    choices = [choice.name if isinstance(choice, enum.Enum) else str(choice) for choice in action.choices or ()]
    are_words = all(choice.split() == [choice] for choice in choices)
    return [kind if action.nargs in (None, 1) else f"{kind}|list[{kind}]", None, choices if are_words else []]


def _version(root: Path) -> str | None:
    """Read the version of the source that is imported: a checkout comes before the installed copy."""
    with contextlib.suppress(OSError):
        if found := re.search(r"""\bversion=["']([^"']+)""", (root / "setup.py").read_text(encoding="utf-8")):
            return found[1]
    return next((info.stem.partition("-")[2] for info in root.glob("slime-*.dist-info")), None)


def _with_stand_in_paths(given: Sequence[str]) -> list[str]:
    """Replace the paths of a missing model, which has its own finding and must not hide what else slime refuses."""
    stand_ins = {"--hf-checkpoint": "", "--ref-load": os.curdir}
    return [
        stand_ins[before] if before in stand_ins and not os.path.isdir(word) else word
        for before, word in zip(["", *given], given, strict=False)
    ]


def _configure_model(args: argparse.Namespace) -> None:
    """Megatron makes most of its checks of a model's layout here, which slime reaches only on the GPUs."""
    configure = getattr(sys.modules.get(MEGATRON_ARGUMENTS), "core_transformer_config_from_args", None)
    if configure is None or args.debug_rollout_only:
        return
    args = copy.copy(args)
    args.apply_rope_fusion = args.moe_permute_fusion = False  # Their kernels may not load without a GPU.
    try:
        configure(args)
    except (AssertionError, TypeError, ValueError) as problem:
        if "transformer_engine" not in sys.modules and re.search(r"\bTE\b|(?i:transformer.?engine)", str(problem)):
            raise NotImplementedError(f"Transformer Engine does not load here: {problem}") from problem
        raise
