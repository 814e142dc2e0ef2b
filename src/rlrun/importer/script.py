"""Find the trainers that a script starts, and report its mistakes and what was assumed in evaluating it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

from rlrun import backends
from rlrun.backends.importing import readers
from rlrun.findings import Finding, RlrunError, count, error, note, warning
from rlrun.importer import cluster, stages
from rlrun.importer.arguments import map_strings, variable_for
from rlrun.importer.launch import Launch, Program, Script, program_in
from rlrun.importer.shell.evaluator import Call, Job, Shell
from rlrun.importer.shell.source import Budget, Place, read_script, too_large
from rlrun.importer.shell.state import Field
from rlrun.importer.shell.unknowns import Unknown
from rlrun.runtime.secrets import is_secret, masked

_AN_ARGUMENT = re.compile(r"--[a-z]|\+*[A-Za-z_]\w*(\.[\w.]+)=|\+\w+=")
_MAX_NAMED = 12
_MAX_ARGUMENTS = 30
_MAX_WORDS = 2000


class _LaunchShell(Shell):
    """A shell that knows of sbatch, and of the files that trainers write."""

    users_variables: Mapping[str, str]
    """Those of `--env`, without what SLURM sets for the script's own job."""

    @cached_property
    def outputs(self) -> stages.Outputs:
        return stages.Outputs(self)

    def jobs_in(self, call: Call) -> Sequence[Job]:
        return cluster.wrapped_jobs(call, self.users_variables)

    def may_appear(self, path: str) -> bool:
        return super().may_appear(path) or self.outputs.holds(path)


def read(
    path: str,
    arguments: Sequence[str],
    given: Mapping[str, str],
    *,
    line: int | None = None,
    directory: str | None = None,
) -> Script:
    script, text, budget = Script(path, directory), read_script(path), Budget()
    options = cluster.sbatch_options(text, path)
    allocation = cluster.allocation(options)
    for task in cluster.task_variables(options, given, Place(path, 1)):
        shell = _evaluate(script, text, arguments, task, given, budget)
        script.texts |= shell.texts
        script.missing_sources += shell.missing_sources
        script.findings += shell.findings
        passes = shell.outputs.passes()
        if line is not None and shell.trainers:
            shell.trainers = _on_line(shell.trainers, line)
        _refuse_several(shell.trainers)
        shell.trainers, found = stages.first_stages(passes, shell.trainers, is_asked=line is not None)
        script.findings += found
        launches = [_launch(call, shell, allocation, script) for call in shell.trainers]
        if not launches:
            launches = [_partial(shell, allocation, script)]
        script.launches += _distinct(launches, script)
        if shell.trainers:
            script.findings += _cut_short(shell, shell.trainers[0])
        script.findings += [*_assumed(shell, launches[0]), *_secrets(shell, given)]
    return script


def _evaluate(
    script: Script,
    text: str,
    arguments: Sequence[str],
    task: Mapping[str, str],
    given: Mapping[str, str],
    budget: Budget,
) -> _LaunchShell:
    """Evaluate a script. If it starts no trainer, retry with unknowns for the arguments and variables that it lacks."""

    def follow(arguments: Sequence[str], variables: Mapping[str, str]) -> _LaunchShell:
        shell = _LaunchShell(
            script.path,
            arguments,
            variables,
            lambda call: bool(_backend_of(call)),
            budget,
            script.unknowns,
            script.directory,
        )
        shell.users_variables = given
        shell.follow(text)
        return shell

    variables = {**task, **given}
    first = follow(arguments, variables)
    if first.trainers or not (first.exit or "python" in text):
        return first

    def required(name: str, place: Place) -> str:
        return script.unknowns.mark(Unknown(name, "required", place, "must be given, or the script starts nothing"))

    unset = {one.variable: one.place for one in first.assumptions if one.variable and not one.is_given}
    marks = {name: required(name, place) for name, place in unset.items() if not re.fullmatch(r"ARG\d+", name)}
    more = [required(f"ARG{at + 1}", first.exit or first.place) for at in range(len(arguments), _MAX_ARGUMENTS)]
    # The numbers that `$#` is compared with, and the positions that are read.
    numbers = map(int, re.findall(r"\$(?:\{?#\}?\"?\W+(?:[a-z]{2}\W+)?|\{?)(\d{1,2})\b", text))
    counts = sorted({0, *(max(0, number + step - len(arguments)) for number in numbers for step in (0, 1))})
    attempts = [*(({}, added) for added in counts[1:]), *((marks, added) for added in counts if marks)]
    for extra, added in attempts:
        with contextlib.suppress(RlrunError):
            shell = follow([*arguments, *more[:added]], {**extra, **variables})
            if shell.trainers:
                return shell
    return first


def _distinct(launches: Sequence[Launch], script: Script) -> list[Launch]:
    """Drop the launches that repeat an earlier one: a retry, or the same run on another node."""

    def identity(launch: Launch) -> tuple[object, ...]:
        variables = {name: text for name, text in launch.variables.items() if not cluster.is_set_by_launcher(name)}
        return launch.words, variables

    seen = list(map(identity, script.launches))
    found: list[Launch] = []
    for launch in launches:
        if identity(launch) not in seen:
            found.append(launch)
            seen.append(identity(launch))
        if len(seen) > cluster.MAX_RUNS:
            raise too_large(launch.place, f"the script starts over {cluster.MAX_RUNS} runs")
    return found


def _backend_of(call: Call) -> tuple[str, Program] | None:
    program = program_in(call.fields)
    if program is None:
        return None
    names = (name for name, reader in readers().items() if reader.recognises(program.entrypoint, program.words))
    return next(((name, program) for name in names), None)


def _on_line(calls: Sequence[Call], line: int) -> list[Call]:
    if chosen := [call for call in calls if call.origin.line == line]:
        return chosen
    lines = ", ".join(dict.fromkeys(str(call.origin.line) for call in calls))
    raise RlrunError(error("usage", f"--line {line} is not where a trainer starts. The script has one at {lines}."))


def _refuse_several(calls: Sequence[Call]) -> None:
    """Refuse several trainer commands, which may be stages or alternatives. One command in a loop may be a sweep."""
    commands = {call.place: call for call in calls}
    undecided = next((call.undecided for call in calls if call.undecided), None)
    if len({tuple(program.words) for _, program in filter(None, map(_backend_of, calls))}) < 2:
        return
    if len(commands) > 1 or (undecided and not all(call.is_in_loop for call in calls)):
        origins = list(dict.fromkeys(call.origin for call in calls))
        cause = f", by the condition at {undecided}, which only a run could decide" if undecided else ""
        flags = " or ".join(f"--line {place.line}" for place in origins)
        fix = f"Add {flags}." if len(origins) > 1 else "Import a copy with one."
        places = " and ".join(map(str, commands))
        message = f"The script starts different trainers at {places}{cause}. An experiment is one. {fix}"
        raise RlrunError(error("several-trainers", message))


def _launch(call: Call, shell: Shell, allocation: Mapping[str, Any], script: Script) -> Launch:
    found = _backend_of(call)
    assert found is not None
    backend, program = found
    if call.job:  # It is a job of its own, whatever the script's #SBATCH lines ask for.
        allocation = cluster.allocation(call.job.options)
    try:
        variables = {**call.variables, **program.variables(call.directory)}
    except (ValueError, RecursionError, RlrunError):
        variables = dict(call.variables)
        message = f"The Ray job's runtime env at {call.place} was not read. Add its variables under backend.variables."
        script.findings.append(warning("runtime-env-not-read", message, "backend.variables"))
    if wrapper := next((word for word in program.wrappers if word in ("docker", "uv", "conda")), None):
        message = (
            f"{call.place} starts the trainer with {wrapper}. rlrun starts "
            f"backends.{backend}.python of the site file, in its container if it has one."
        )
        script.findings.append(note("wrapper-left-out", message, "backend.python"))
    starts_ray = any("start" in other.words and "ray" in other.words for other in shell.calls)
    hints = {**cluster.wrapper_settings(program, starts_ray=starts_ray), **allocation}
    if readers()[backend].counts_rays_gpus:
        hints = cluster.ray_node(shell.calls) | hints
    if allocation:
        hints.pop("launcher.address", None)
    hints = {key: map_strings(value, lambda text: _masked(text, shell)) for key, value in hints.items()}
    arguments, unknown_lists = _known_arguments(program.arguments, shell, script)
    variables = {name: _masked(_deduplicate_path(name, text), shell) for name, text in variables.items()}
    return Launch(backend, program.entrypoint, arguments, unknown_lists, variables, hints, call.directory, call.place)


def _partial(shell: Shell, allocation: Mapping[str, Any], script: Script) -> Launch:
    texts = {name: text for name, text in shell.state.variables.items() if isinstance(text, str)}
    for backend, reader in readers().items():
        found = reader.without_command(texts)
        if found and shell.exit is None:
            entrypoint, names, hints = found
            places = [shell.assigned.get(name, shell.place) for name in names]
            fields = [Field(word, at) for name, at in zip(names, places, strict=True) for word in texts[name].split()]
            arguments, unknown_lists = _known_arguments(fields, shell, script)
            variables = {name: _masked(text, shell) for name, text in texts.items() if name in shell.state.exported}
            message = (
                f"The script starts no trainer, so {' and '.join(names)} were taken for the arguments of {entrypoint}. "
                f"For the rest of the command, backend={backend} and env=native have rlrun's own values."
            )
            script.findings.append(note("options-only", message))
            hints, folder = {**hints, **allocation}, shell.state.directory
            return Launch(
                backend, entrypoint, arguments, unknown_lists, variables, hints, folder, places[0], is_partial=True
            )
    raise RlrunError(_no_trainer(shell, script), *{one.message: one for one in shell.findings}.values())


def _deduplicate_path(name: str, text: str) -> str:
    """Drop repeated entries from a search path, which a loop may extend again and again."""
    return ":".join(dict.fromkeys(text.split(":"))) if name.endswith("PATH") and "://" not in text else text


def _masked(text: str, shell: Shell) -> str:
    for secret, mark in shell.secrets.items():
        text = text.replace(secret, mark) if len(secret) >= 8 else text
    return masked(text, shell.unknown("", "is a secret", "secret"))


def _note_secrets(fields: Sequence[Field], shell: Shell) -> None:
    """Record the values of secret arguments, so that they are masked in all other arguments too."""
    for (last, _), (text, place) in pairwise([Field("", shell.place), *fields]):
        flag = last if last.startswith("--") else ""
        name, value = text.split("=", 1) if "=" in text else (flag, text)
        is_value = "\0" not in value and not value.startswith("--")
        if is_value and re.fullmatch(r"(--|\+*)[A-Za-z][\w.-]*", name) and is_secret(name, value):
            shell.place = place
            shell.secret(variable_for(name.lstrip("+-")), value)


def _known_arguments(fields: Sequence[Field], shell: Shell, script: Script) -> tuple[list[Field], list[Unknown]]:
    """Separate known arguments from unknown lists. A wholly unknown word is a list, unless it follows a flag."""
    if len(fields) > _MAX_WORDS:
        raise too_large(fields[0].place, f"the trainer has over {_MAX_WORDS:,} arguments")
    _note_secrets(fields, shell)
    known: list[Field] = []
    unknown_lists: list[Unknown] = []
    for text, place in fields:
        unknown = script.unknowns.whole(text)
        follows_flag = known and re.fullmatch(r"--[^=]+", known[-1].text)
        is_value = unknown and follows_flag and not unknown.is_list and unknown.kind != "inherited"
        if unknown and unknown.kind != "secret" and not is_value:
            if unknown.kind == "unset":
                message = f"{unknown.place} passes {unknown.name}, which is not set, and so adds no argument."
                script.findings.append(note("taken-as-unset", message))
            elif unknown.kind != "inherited":
                unknown_lists.append(unknown)
        elif text.isspace() or text[:2] == " #":
            message = (
                f"{place} has a blank after a backslash, which makes that blank an argument. The trainer may refuse "
                "it. The experiment leaves it out."
            )
            script.findings.append(warning("command-cut-short", message))
            if "#" in text:  # The rest was meant as a comment.
                break
        elif text or follows_flag:
            known.append(Field(_masked(text, shell), place))
    return known, unknown_lists


def _no_trainer(shell: Shell, script: Script) -> Finding:
    titles = ", ".join(backends.get(name).title for name in readers())
    candidates = ((call, program_in(call.fields)) for call in shell.calls)
    programs = [(call, program) for call, program in candidates if program]
    unset = ", ".join(dict.fromkeys(one.variable for one in shell.assumptions if one.variable))
    if shell.exit:
        reason = f"{shell.exit}: the script exits here, before it starts a trainer"
    elif submit := next((call for call in shell.calls if _submits_a_file(call, shell)), None):
        return error("no-trainer", f"{submit.place}: the script submits a job, which is not read. Import its script.")
    elif not programs and (inner := next((call for call in shell.calls if call.job), None)):
        message = f"{inner.origin}: the job starts no trainer of {titles}. Check that the files it runs are here."
        return error("no-trainer", message)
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


def _submits_a_file(call: Call, shell: Shell) -> bool:
    return call.words[0] == "sbatch" and not shell.jobs_in(call)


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
    needed = {one.name for word in launch.words for one in shell.unknowns.within(word) if one.kind == "unset"}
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
