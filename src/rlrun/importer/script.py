"""The trainers that a script starts, and what is wrong with the way it starts them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from rlrun import backends
from rlrun.backends.reading import readers
from rlrun.findings import Finding, RlrunError, count, error, note, warning
from rlrun.importer import cluster
from rlrun.importer.secrets import SHAPED
from rlrun.importer.shell.evaluator import Call, Shell
from rlrun.importer.shell.source import Budget, Place, read_script, too_large
from rlrun.importer.shell.state import Field
from rlrun.importer.shell.unknowns import Unknown, Unknowns
from rlrun.importer.wrappers import Program, program_in

_AN_ARGUMENT = re.compile(r"--[a-z]|\+*[A-Za-z_]\w*(\.[\w.]+)=|\+\w+=")


@dataclass(frozen=True)
class Launch:
    backend: str
    entrypoint: str
    arguments: Sequence[Field]
    open_lists: Sequence[Unknown]
    """Further arguments, which cannot be known."""
    variables: Mapping[str, str]
    hints: Mapping[str, Any]
    directory: str
    place: Place
    is_partial: bool = False
    """Whether the script only sets option strings, for another to start the trainer with."""

    @property
    def words(self) -> list[str]:
        return [argument.text for argument in self.arguments]


@dataclass
class Script:
    path: str
    unknowns: Unknowns = field(default_factory=Unknowns)
    launches: list[Launch] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)

    def places_of(self, spelling: str) -> list[Place]:
        """The lines that write a native key. An argument that comes from a variable has only the command's."""
        written = re.compile(rf"^[^#]*(?<![\w.-]){re.escape(spelling)}(?![\w.-])")
        lines = (
            (Place(path, at), line)
            for path, text in self.texts.items()
            if spelling in text
            for at, line in enumerate(text.split("\n"), 1)
        )
        return [place for place, line in lines if spelling in line and written.match(line)]


def read(path: str, arguments: Sequence[str], given: Mapping[str, str], *, line: int | None = None) -> Script:
    script, text, budget = Script(path), read_script(path), Budget()
    options = cluster.sbatch_options(text, path)
    allocation = cluster.allocation(options)
    tasks = [] if "SLURM_ARRAY_TASK_ID" in given else cluster.array_tasks(options, path)
    for task in [{"SLURM_ARRAY_TASK_ID": str(task)} for task in tasks] or [{}]:
        variables = {**cluster.slurm_variables(allocation), **task, **given}
        shell = Shell(path, arguments, variables, lambda call: _backend_of(call) is not None, budget, script.unknowns)
        shell.follow(text)
        script.texts |= shell.texts
        script.findings += shell.findings
        if line is not None and shell.trainers:
            shell.trainers = _on_line(shell.trainers, line)
        launches = [_launch(call, shell, allocation, script) for call in shell.trainers] or [
            _partial(shell, allocation, script)
        ]
        _refuse_stages(shell.trainers)
        script.launches += _distinct(launches, script)
        script.findings += [*_cut_short(shell), *_assumed(shell, launches[0]), *_secrets(shell, given)]
    return script


def _distinct(launches: Sequence[Launch], script: Script) -> list[Launch]:
    """A retry, or the same run for another node, is no further run."""

    def identity(launch: Launch) -> tuple[object, ...]:
        variables = {name: text for name, text in launch.variables.items() if not cluster.is_the_launchers(name)}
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


def _refuse_stages(calls: Sequence[Call]) -> None:
    """One command with several sets of values is a sweep. Several commands may be stages, or alternatives."""
    commands = {call.place: call for call in calls}
    doubt = next((call.doubt for call in calls if call.doubt), None)
    if len({tuple(program.words) for _, program in filter(None, map(_backend_of, calls))}) < 2:
        return
    if len(commands) > 1 or (doubt and not all(call.is_in_loop for call in calls)):
        origins = list(dict.fromkeys(call.origin for call in calls))
        cause = f", by the condition at {doubt}, which only a run could decide" if doubt else ""
        fix = (
            f"Add {' or '.join(f'--line {place.line}' for place in origins)}."
            if origins[1:]
            else "Import a copy with one."
        )
        places = " and ".join(map(str, commands))
        message = f"The script starts different trainers at {places}{cause}. An experiment is one. {fix}"
        raise RlrunError(error("several-trainers", message))


def _launch(call: Call, shell: Shell, allocation: Mapping[str, Any], script: Script) -> Launch:
    found = _backend_of(call)
    assert found is not None
    backend, program = found
    try:
        variables = {**call.variables, **program.variables()}
        is_unread = program.option("ray", "--runtime-env") is not None
    except (ValueError, RecursionError):
        variables, is_unread = dict(call.variables), True
    if is_unread:
        message = f"The Ray job's runtime env at {call.place} was not read. Add its variables under backend.variables."
        script.findings.append(warning("runtime-env-not-read", message, "backend.variables"))
    if wrapper := next((word for word in program.wrappers if word in ("docker", "uv", "conda")), None):
        message = (
            f"{call.place} starts the trainer with {wrapper}. rlrun starts "
            f"backends.{backend}.python of the site file, in its container if it has one."
        )
        script.findings.append(note("wrapper-left-out", message, "backend.python"))
    starts_ray = any("start" in other.words and "ray" in other.words for other in shell.calls)
    hints = {**cluster.of_wrappers(program, starts_ray=starts_ray), **allocation}
    if allocation:
        hints.pop("launcher.address", None)
    arguments, open_lists = _known_arguments(program.arguments, shell, script)
    variables = {name: _masked(_each_once(name, text), shell) for name, text in variables.items()}
    return Launch(backend, program.entrypoint, arguments, open_lists, variables, hints, call.directory, call.place)


def _partial(shell: Shell, allocation: Mapping[str, Any], script: Script) -> Launch:
    texts = {name: text for name, text in shell.state.variables.items() if isinstance(text, str)}
    for backend, reader in readers().items():
        if shell.exit is None and (found := reader.without_command(texts)):
            entrypoint, names, hints = found
            places = [shell.assigned.get(name, shell.place) for name in names]
            fields = [
                Field(word, place) for name, place in zip(names, places, strict=True) for word in texts[name].split()
            ]
            arguments, open_lists = _known_arguments(fields, shell, script)
            variables = {name: _masked(text, shell) for name, text in texts.items() if name in shell.state.exported}
            message = (
                f"The script starts no trainer, so {' and '.join(names)} were taken for the arguments of {entrypoint}. "
                f"For the rest of the command, backend={backend} and env=native have rlrun's own values."
            )
            script.findings.append(note("options-only", message))
            hints = {**hints, **allocation}
            return Launch(
                backend, entrypoint, arguments, open_lists, variables, hints, shell.state.directory, places[0], True
            )
    raise RlrunError(_no_trainer(shell, script), *shell.findings)


def _no_trainer(shell: Shell, script: Script) -> Finding:
    titles = ", ".join(backends.get(name).title for name in readers())
    programs = [(call, program) for call in shell.calls if (program := program_in(call.fields))]
    unset = ", ".join(dict.fromkeys(one.variable for one in shell.assumptions if one.variable))
    if shell.exit:
        reason = f"{shell.exit}: the script exits here, before it starts a trainer"
    elif programs:
        call, program = max(programs, key=lambda pair: len(pair[1].arguments))
        lists = [one for word in program.words for one in script.unknowns.within(word) if one.is_list]
        what = f"{lists[0].name} {lists[0].reason}" if lists else f"its arguments are not those of {titles}"
        reason = f"{call.place}: the script starts {script.unknowns.shown(program.entrypoint)}, but {what}"
    else:
        reason = f"{shell.place}: the script has ended here, and has started no trainer of {titles}"
    unmet = f" Its conditions read {unset}, which nothing sets." if unset else ""
    return error(
        "no-trainer", f"{reason}.{unmet} Give its variables with --env NAME=VALUE, and its arguments after `--`."
    )


def _each_once(name: str, text: str) -> str:
    """A search path that a loop extends again and again is still the same."""
    return ":".join(dict.fromkeys(text.split(":"))) if name.endswith("PATH") and "://" not in text else text


def _masked(text: str, shell: Shell) -> str:
    for secret, mark in shell.secrets.items():
        text = text.replace(secret, mark) if len(secret) >= 8 else text
    return SHAPED.sub(lambda _: shell.unknown("", "is a secret", "secret"), text)


def _known_arguments(fields: Sequence[Field], shell: Shell, script: Script) -> tuple[list[Field], list[Unknown]]:
    """An unknown that is a whole word is a value after a flag, and otherwise stands for arguments."""
    known: list[Field] = []
    open_lists: list[Unknown] = []
    for text, place in fields:
        unknown = script.unknowns.whole(text)
        follows_flag = known and re.fullmatch(r"--[^=]+", known[-1].text)
        if (
            unknown
            and unknown.kind != "secret"
            and (unknown.is_list or unknown.kind == "inherited" or not follows_flag)
        ):
            if unknown.kind == "unset":
                message = f"{unknown.place} passes {unknown.name}, which is not set, and so adds no argument."
                script.findings.append(note("taken-as-unset", message))
            elif unknown.kind != "inherited":
                open_lists.append(unknown)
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
    return known, open_lists


def _cut_short(shell: Shell) -> Iterator[Finding]:
    """Arguments that bash takes for a command of their own, or gives to `tee`."""
    for trainer in shell.trainers[:1]:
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
            message = (
                f"The command ends at {trainer.fields[-1].place}, before {count(len(names), 'argument')} from "
                f"{next(iter(lost))} on: {', '.join(names)}. A comment, a blank after a backslash or a missing "
                "backslash ends a command. The trainer never got these, and so the experiment does not have them. "
                "If they are meant, mend the script and import it again."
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
    if others := [f"{name} ({place})" for name, place in reversed(first.items()) if name not in needed]:
        message = f"Conditions were decided with these unset: {', '.join(others)}. --env NAME=VALUE sets one."
        yield note("taken-as-unset", message)
    if places := list(dict.fromkeys(one.place for one in shell.assumptions if not one.variable)):
        lines = ", ".join(str(place.line if place.file == last.file else place) for last, place in pairwise(places))
        yield note(
            "decided-by-files", f"This machine's files answered the tests at {places[0]}{lines and ', '}{lines}."
        )
    if doubt := next((call.doubt for call in shell.trainers if call.doubt), None):
        yield note("conditional-trainer", f"The trainer starts only if the condition at {doubt} lets it.")


def _secrets(shell: Shell, given: Mapping[str, str]) -> Iterator[Finding]:
    for value, mark in shell.secrets.items():
        if value not in given.values():
            (secret,) = shell.unknowns.within(mark)
            message = (
                f"{secret.place} holds the value of {secret.name}. It was not copied. Keep it out of the script too."
            )
            yield warning("secret-in-script", message)
