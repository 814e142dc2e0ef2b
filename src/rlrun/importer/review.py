"""Report what is wrong with the way a script starts its trainer, and what was assumed in evaluating it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise

from rlrun import backends
from rlrun.backends.importing import readers
from rlrun.findings import Finding, count, error, note, warning
from rlrun.importer.launch import Launch, Script, program_in
from rlrun.importer.shell.evaluator import Call, Shell

_AN_ARGUMENT = re.compile(r"--[a-z]|\+*[A-Za-z_]\w*(\.[\w.]+)=|\+\w+=")
_MAX_NAMED = 12


def review(shell: Shell, launch: Launch, given: Mapping[str, str]) -> list[Finding]:
    cut = _cut_short(shell, shell.trainers[0]) if shell.trainers else ()
    return [*cut, *_assumed(shell, launch), *_secrets(shell, given)]


def no_trainer(shell: Shell, script: Script) -> Finding:
    titles = ", ".join(backends.get(name).title for name in readers())
    candidates = ((call, program_in(call.fields)) for call in shell.calls)
    programs = [(call, program) for call, program in candidates if program]
    unset = ", ".join(dict.fromkeys(one.variable for one in shell.assumptions if one.variable))
    if shell.exit:
        reason = f"{shell.exit}: the script exits here, before it starts a trainer"
    elif submit := next((call for call in shell.calls if call.words[0] == "sbatch"), None):
        return error("no-trainer", f"{submit.place}: the script submits a job, which is not read. Import its script.")
    elif programs and not unset:
        call, program = max(programs, key=lambda pair: len(pair[1].arguments))
        if cut := next(_cut_short(shell, call), None):
            return error("no-trainer", f"{call.place}: too little of the command is left to recognise. {cut.message}")
        lists = [one for word in program.words for one in script.unknowns.within(word) if one.is_list]
        what = f"{lists[0].name} {lists[0].reason}" if lists else f"its arguments are not those of {titles}"
        reason = f"{call.place}: the script starts {script.unknowns.shown(program.entrypoint)}, but {what}"
    else:
        reason = f"{shell.place}: the script has ended here, and has started no trainer of {titles}"
    unmet = f" Its conditions read {unset}, which nothing sets." if unset else ""
    message = f"{reason}.{unmet} Give its variables with --env NAME=VALUE, and its arguments after `--`."
    return error("no-trainer", message)


def _cut_short(shell: Shell, trainer: Call) -> Iterator[Finding]:
    """Warn of trainer arguments that bash takes for a separate command, or passes to `tee`."""
    later = shell.calls[next(at for at, call in enumerate(shell.calls) if call is trainer) + 1 :]
    lost = {
        one.place: None
        for call in later
        if _AN_ARGUMENT.match(call.words[0]) or call.words[0] == "tee"
        for one in call.fields
        if _AN_ARGUMENT.match(one.text) and one.text != "--append"
    }
    names = dict.fromkeys(
        re.split(r"[=\s\0]", one.text)[0]
        for call in later
        for one in call.fields
        if one.place in lost and _AN_ARGUMENT.match(one.text)
    )
    if lost:
        named = ", ".join(list(names)[:_MAX_NAMED])
        if len(names) > _MAX_NAMED:
            named += " and more"
        message = (
            f"The command ends at {trainer.fields[-1].place}, before {count(len(names), 'argument')} from "
            f"{next(iter(lost))} on: {named}. A comment, a blank after a backslash or a missing "
            "backslash ends a command. The trainer never got these, and so the experiment does not have them. "
            "If they are meant, fix the script and import it again."
        )
        yield warning("command-cut-short", message)


def _assumed(shell: Shell, launch: Launch) -> Iterator[Finding]:
    needed = {
        unknown.name for word in launch.words for unknown in shell.unknowns.within(word) if unknown.kind == "unset"
    }
    first = {one.variable: one.place for one in reversed(shell.assumptions) if one.variable and not one.is_given}
    for name in sorted(first.keys() & needed):
        how = "its arguments after `--`" if re.fullmatch(r"ARG\d+", name) else f"--env {name}=VALUE"
        message = (
            f"The condition at {first[name]} was decided with {name} unset, yet the trainer needs its value. "
            f"Other values may depend on it. Import again with {how}."
        )
        yield warning("decided-as-unset", message)
    others = [f"{name} ({place})" for name, place in reversed(first.items()) if name not in needed]
    if others:
        message = f"Conditions were decided with these unset: {', '.join(others)}. --env NAME=VALUE sets one."
        yield note("taken-as-unset", message)
    if places := list(dict.fromkeys(one.place for one in shell.assumptions if not one.variable)):
        later = (place.line if place.file == last.file else place for last, place in pairwise(places))
        lines = ", ".join(map(str, [places[0], *later]))
        yield note("decided-by-files", f"This machine's files answered the tests at {lines}.")
    if undecided := next((call.undecided for call in shell.trainers if call.undecided), None):
        yield note("conditional-trainer", f"The trainer starts only if the condition at {undecided} lets it.")


def _secrets(shell: Shell, given: Mapping[str, str]) -> Iterator[Finding]:
    for value, mark in shell.secrets.items():
        if value not in given.values():
            (secret,) = shell.unknowns.within(mark)
            message = f"{secret.place} holds the value of {secret.name}. It was not copied. Remove it from the script."
            yield warning("secret-in-script", message)
