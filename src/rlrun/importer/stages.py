"""Tell the stages of one training from the points of a sweep, by the files that each start of a trainer reads."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rlrun.backends.native.syntax import resolve_references
from rlrun.findings import Finding, RlrunError, count, error, warning
from rlrun.importer.launch import program_in
from rlrun.importer.shell.evaluator import Call, Shell
from rlrun.importer.shell.source import Place
from rlrun.importer.shell.unknowns import Unknown

# By the ends of their names, so that a fork's keys count too.
_WEIGHTS = re.compile(r"(model|adapter|lora)[._-]path$|^(hf|pretrained)-checkpoint$|^[\w-]+-load$")
_RESUMES = re.compile(r"^load$|resume(_from)?(_path|_mode)?$")
_DATA = re.compile(r"train_(files|data)$|^prompt-data$")
_CHECKPOINTS = ("trainer.default_local_dir", "trainer.ckpt_path", "save")
_EXPORTS = re.compile(r"(export_path|default_hdfs_dir|rollout_data_dir)$|^(save-hf|critic-save)$")
_LENGTH = re.compile(r"(epochs|training_steps)$|^(num-rollout|num-epoch|train-iters|exit-interval)$")
_NAMES_AN_OUTPUT = re.compile(r"(^|[._-])(o|out|output|target|dest|dst|save|export|default_local)([._-]|$)")
_COPIES = ("cp", "mv", "ln", "rsync")
_WRITES_NO_MODEL = ("mkdir", "ls", "find", "du", "chmod", "tee", "touch", "grep", "tail", "head", "sbatch")
_FROM_A_FILE = re.compile(r"`(cat|jq)`|is read ")


@dataclass(eq=False)
class Pass:
    """One start of a trainer."""

    call: Call
    arguments: dict[str, str]
    after: frozenset[Pass] = frozenset()
    """The earlier passes that it builds on, directly or not."""
    reason: str = ""
    if_sweep: str = ""
    """What to do if the passes are meant to be independent."""
    is_accident: bool = False
    """Whether it resumes another only because neither names a folder."""


class _Written(NamedTuple):
    source: Pass
    """The pass that wrote a path, or from whose files it was made."""
    step: Call | None = None
    """The command that made it, if not the trainer."""


class Outputs:
    """Follows a shell's programs, and keeps the paths that hold what a trainer wrote, or something made from that."""

    def __init__(self, shell: Shell) -> None:
        self._shell, self._seen = shell, 0
        self._passes: list[Pass] = []
        self._written: dict[str, _Written] = {}
        self._resumable: dict[str, Pass] = {}
        self._given: set[str] = set()
        """The paths that passes read, and that no pass wrote."""
        self._readers: dict[tuple[Place, str], Pass] = {}
        """For each command that names a written path, the pass that wrote it."""

    def holds(self, path: str) -> bool:
        self.passes()
        return self._writer(path) is not None

    def passes(self) -> list[Pass]:
        calls, trainers = self._shell.calls, self._shell.trainers
        for call in calls[self._seen :]:
            if len(self._passes) < len(trainers) and call is trainers[len(self._passes)]:
                self._add_pass(call)
            elif self._passes:
                self._add_step(call)
        self._seen = len(calls)
        return self._passes

    def _writer(self, path: str) -> _Written | None:
        return next((self._written[folder] for folder in _with_parents(path) if folder in self._written), None)

    def _add_pass(self, call: Call) -> None:
        program = program_in(call.fields)
        new = Pass(call, dict(_named(program.words if program else call.words)))
        resolve_references(new.arguments, {})
        folder, resumes = _checkpoint_folder(new)
        inputs = [
            (name, path)
            for name, text in new.arguments.items()
            if _WEIGHTS.search(name) or _DATA.search(name) or (_RESUMES.search(name) and _is_read(name, new))
            for path in _paths(text, call)
            if not (path == folder and _RESUMES.search(name))
        ]
        is_retry = any(new.arguments == old.arguments for old in self._passes)
        for name, path in inputs:
            if not new.after and not (is_retry and _RESUMES.search(name)):
                self._link(new, name, path)
        earlier = self._resumable.get(folder)
        if earlier and resumes and not new.after and not is_retry and not self._computed_since(earlier, folder):
            new.after, new.reason = earlier.after | {earlier}, "resumes from the folder that an earlier pass saves to"
            new.if_sweep = "If a sweep is meant, give each pass a folder of its own."
            is_longer = any(_LENGTH.search(name) for name, _ in new.arguments.items() - earlier.arguments.items())
            new.is_accident = not is_longer and new.arguments.keys().isdisjoint(_CHECKPOINTS)
        self._given |= {path for _, path in inputs if not self._writer(path)}
        exports = (path for name, text in new.arguments.items() if _EXPORTS.search(name) for path in _paths(text, call))
        self._written |= dict.fromkeys(filter(None, (folder, *exports)), _Written(new))
        if _saves(new):
            self._resumable[folder] = new
        self._passes.append(new)

    def _link(self, new: Pass, name: str, path: str) -> None:
        """Link a pass to the earlier one that one of its inputs comes from, if there is one."""
        written = self._writer(path)
        if written and written.step:
            source, how = written.source, f"what {written.step.place} makes from an earlier pass's output"
        elif written and (path not in self._given or path in self._written or _RESUMES.search(name)):
            # Base weights that the first pass read too may lie in a folder that is saved to.
            source, how = written.source, "a folder that an earlier pass saves to"
        elif found := self._read_back(path):
            source, how = found[0], f"a value that {found[1].place} finds after an earlier pass has run"
            new.if_sweep = "If no pass changes that value, give its variable with --env NAME=VALUE."
        else:
            return
        new.after, new.reason = source.after | {source}, f"takes {name} from {how}"

    def _read_back(self, path: str) -> tuple[Pass, Unknown] | None:
        for unknown in self._computed_since(self._passes[0], path) if self._passes else ():
            for (place, command), source in self._readers.items():
                if place == unknown.place and f"`{command}`" in unknown.reason:
                    return source, unknown
            # A download gives each pass the same unknown, the first one included.
            first = self._shell.unknowns.within("".join(self._passes[0].arguments.values()))
            if unknown not in first or _FROM_A_FILE.search(unknown.reason):
                return self._passes[-1], unknown
        return None

    def _computed_since(self, earlier: Pass, text: str) -> list[Unknown]:
        unknowns = self._shell.unknowns
        return [one for one in unknowns.within(text) if one in unknowns.history[earlier.call.moment :]]

    def _add_step(self, call: Call) -> None:
        """Follow a command between passes, such as one that merges a checkpoint's shards."""
        command = os.path.basename(call.words[0])
        operands = [(name, path) for name, text in _named(call.words[1:]) for path in _paths(text, call)]
        if command == "rm":
            removed = {path.removesuffix("/*") for _, path in operands}
            self._resumable = {
                folder: one for folder, one in self._resumable.items() if removed.isdisjoint(_with_parents(folder))
            }
            return
        source = next((found.source for _, path in operands if (found := self._writer(path))), None)
        if source:
            self._readers[call.place, command] = source
        elif command in ("ls", "find"):  # It may search above the passes' folders.
            roots = {re.sub(r"/[^/]*\*.*", "", path) for _, path in operands}
            for folder, written in self._written.items():
                if not roots.isdisjoint(_with_parents(folder)):
                    self._readers[call.place, command] = written.source
        elif any("merge" in os.path.basename(word) for word in call.words[:3]):
            source = self._passes[-1]
        if source is None or command in _WRITES_NO_MODEL:
            return
        above_given = {folder for path in self._given for folder in _with_parents(os.path.dirname(path))}
        for name, path in operands[-1:] if command in _COPIES else operands:
            # A merge also names the base model, which stays as it is.
            is_output = command in _COPIES or _NAMES_AN_OUTPUT.search(name)
            if path not in above_given and (is_output or not (path in self._given or self._writer(path))):
                self._written[path] = _Written(source, call)


def first_stages(passes: Sequence[Pass], chosen: Sequence[Call], *, is_asked: bool) -> tuple[list[Call], list[Finding]]:
    """Return the chosen trainers that build on no other of them. Refuse if some do, unless `is_asked`."""
    identities = set(map(id, chosen))
    own = [one for one in passes if id(one.call) in identities]
    linked = [one for one in own if not one.after.isdisjoint(own)]
    later = [one for one in linked if not one.is_accident]
    findings = []
    if later:
        place, first = later[0].call.origin, own[0].call.origin
        cause = f"{place}: pass {own.index(later[0]) + 1} of the trainer {later[0].reason}"
        way_on = "Train each later stage with run.init_from=RUN, where RUN is the stage before it."
        if not is_asked:
            message = (
                f"{cause}. These are stages, and the points of a sweep are independent. "
                f"Add --line {first.line} to import the first stage. {way_on} {later[0].if_sweep}"
            )
            raise RlrunError(error("stages-not-a-sweep", message.rstrip()))
        message = f"{cause}. The import leaves out {count(len(later), 'later stage')}. {way_on}"
        findings.append(warning("later-stages-left-out", message))
    elif linked:
        message = (
            f"{linked[0].call.origin}: the passes save to the same default folder, so each would resume the one "
            "before it. In the sweep, each point has its own folder and starts from the model."
        )
        findings.append(warning("shared-save-folder", message))
    return [one.call for one in own if one not in later], findings


def _named(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Pair each value with its key or flag, or with "" if it has none."""
    flag = ""
    for word in words:
        if match := re.fullmatch(r"[-+]*([\w.-]+)=(.*)", word, re.DOTALL):
            yield match[1], match[2].strip("'\"")
        elif not word.startswith("-"):
            yield flag, word
        flag = word.lstrip("-") if word.startswith("-") and "=" not in word else ""


def _paths(text: str, call: Call) -> list[str]:
    """Read a value as a path, or as a list of them."""
    items = [item.strip("'\" ") for item in text.strip("[]").split(",")] if text.startswith("[") else [text]
    paths = (re.sub(r"^~(?=/|$)", lambda _: os.environ.get("HOME", "~"), item) for item in items)
    return [
        os.path.normpath(path if path.startswith("\0") else os.path.join(call.directory, path))
        for path in paths
        if path.lower() not in ("", "null", "none")
    ]


def _with_parents(path: str) -> list[str]:
    parts = path.split("/")[:100]
    return ["/".join(parts[:end]) for end in range(len(parts), 0, -1)]


def _is_read(name: str, one: Pass) -> bool:
    """Tell whether a key for resuming names a path that is used. Old releases take the path as the mode."""
    if name.endswith("_mode"):
        return "/" in one.arguments[name]
    return one.arguments.get("trainer.resume_mode", "").lower() not in ("disable", "none", "null")


def _checkpoint_folder(one: Pass) -> tuple[str, bool]:
    """Return the folder that a pass saves to, or "", and whether it resumes from a checkpoint that it finds there."""
    arguments = one.arguments
    if any(name.startswith("actor_rollout_ref.") for name in arguments):
        project, run = arguments.get("trainer.project_name", "verl_examples"), arguments.get("trainer.experiment_name")
        default = f"checkpoints/{project}/{run or 'gsm8k'}"
    else:
        default = "~/ckpts" if any(name.startswith("trainer.") for name in arguments) else ""
    folder = "".join(_paths(next((arguments[name] for name in _CHECKPOINTS if name in arguments), default), one.call))
    if default:
        return folder, arguments.get("trainer.resume_mode", "auto").lower() in ("auto", "latest")
    return folder, folder in _paths(arguments.get("load", ""), one.call)


def _saves(one: Pass) -> bool:
    if any(name.startswith("actor_rollout_ref.") for name in one.arguments):
        every = one.arguments.get("trainer.save_freq", "-1")
    else:
        every = one.arguments.get("trainer.ckpt_interval", "1")
    return not every.startswith("-") and every != "0"
