"""Evaluate a script command by command, and record the programs that it would start."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rlrun.findings import RlrunError, warning
from rlrun.importer.shell import builtins, conditions, utilities
from rlrun.importer.shell.control import Control, Jump
from rlrun.importer.shell.source import Budget, Place, read_script, too_large, unreadable
from rlrun.importer.shell.state import Field, State, Truth, Value
from rlrun.importer.shell.syntax import Lexer
from rlrun.importer.shell.unknowns import Unknowns
from rlrun.importer.shell.words import Token
from rlrun.runtime.secrets import logins

_SETUP_FILE = re.compile(r"(^|/)(activate|conda\.sh|mamba\.sh|set_env\.sh|\.bashrc|\.bash_profile|\.?profile)$|^/etc/")
_SHELLS = ("bash", "sh", "zsh")
_ADD_ARGUMENTS = ("xargs", "parallel")
_ONLY_NAME_PROGRAMS = ("pkill", "pgrep", "grep", "which", "type", "ssh", "chmod", "cp", "mv", "rm", "ln", "ls")


class Job(NamedTuple):
    """A command that the script submits, as with `sbatch --wrap`."""

    command: Field
    options: Mapping[str, str | bool]
    variables: Mapping[str, str]
    """Those that it has besides the exported ones."""
    directory: str


@dataclass(frozen=True)
class Call:
    """A program that the script would start."""

    fields: Sequence[Field]
    variables: Mapping[str, str]
    """The variables that the script exports to it."""
    directory: str
    undecided: Place | None
    """An undecided condition around it."""
    is_in_loop: bool
    origin: Place
    """The command itself, or the call of the outermost function that it is in."""
    job: Job | None
    """The submitted job that it is in."""
    moment: int
    """How long the history of unknowns was when it started."""

    @property
    def place(self) -> Place:
        return self.fields[0].place

    @property
    def words(self) -> list[str]:
        return [field.text for field in self.fields]


class Shell(Control):
    """The bash evaluator. Of this process's variables, only HOME and USER reach the script."""

    def __init__(
        self,
        script: str,
        arguments: Sequence[str],
        given: Mapping[str, str],
        is_trainer: Callable[[Call], bool],
        budget: Budget | None = None,
        unknowns: Unknowns | None = None,
        directory: str | None = None,
    ) -> None:
        own: dict[str, Value] = {name: os.environ[name] for name in ("HOME", "USER") if name in os.environ}
        state = State(directory or os.getcwd(), os.path.abspath(script), list(arguments), own)
        super().__init__(state, given, budget or Budget(), unknowns or Unknowns())
        self.calls: list[Call] = []
        self.trainers: list[Call] = []
        self.exit: Place | None = None
        self.texts: dict[str, str] = {}
        self.missing_sources: list[str] = []
        self._callers: list[Place] = []
        self._job: Job | None = None
        self._is_trainer = is_trainer

    @property
    def progress(self) -> int:
        return len(self.trainers)

    def jobs_in(self, call: Call) -> Sequence[Job]:
        """List the jobs that a program submits. Bash itself knows of none."""
        return ()

    def follow(self, text: str) -> None:
        """Evaluate a script. An error after the trainer has started is only a warning."""
        try:
            self._run_text(text, Place(self.state.script, 1))
        except Jump as jump:
            self.exit = jump.place
        except RecursionError as problem:
            raise too_large(self.place, "the nesting is too deep") from problem
        except RlrunError as problem:
            if not self.trainers or self.loops or problem.findings[0].code != "script-not-understood":
                raise
            self.findings.append(warning("script-partly-read", f"{problem} What follows was not read."))

    def simple(self, token: Token) -> Truth:
        words, assignments = list(token.words), []
        while words and (assignment := builtins.as_assignment(words[0])):
            assignments.append(assignment)
            del words[0]
        if not words:
            self.state.status = True
            for assignment in assignments:
                builtins.assign(assignment, self)
            if token.redirects and not assignments:  # As in `$(< FILE)`.
                self.stdout.append(self.unknown("file", "is read from a file while the script runs"))
            return self.state.status
        name = words[0].plain or ""
        if name in builtins.DECLARATIONS:
            builtins.declare(name, words[1:], self)
            return True
        if name in ("[", "test"):
            with self.testing():
                operands = [field.text for field in self.fields(words[1:])]
                return conditions.holds(operands[:-1] if name == "[" else operands, self)
        if any(word.items is not None for word in words):
            raise unreadable(token.place, "bash takes no unquoted parentheses in an argument.")
        fields = self.fields(words)
        outer = {one.name: self.state.variables.get(one.name) for one in assignments}
        exported = self.state.exported
        for assignment in assignments:
            builtins.assign(assignment, self)
            self.state.exported |= {assignment.name}
        self.place = token.place
        try:
            with self.redirected(token.redirects):
                return self._command(fields) if fields else True
        finally:
            self._restore(outer)
            self.state.exported -= outer.keys() - exported

    def _restore(self, values: Mapping[str, Value | None]) -> None:
        for name, value in values.items():
            if value is None:
                self.state.variables.pop(name, None)
            else:
                self.state.variables[name] = value

    def _run_text(self, text: str, start: Place) -> None:
        self.texts.setdefault(start.file, text)
        self.budget.spend(start, text.count("\n") / 5, characters=len(text))
        self.run_tokens(Lexer(text, start).tokens())

    def _command(self, fields: Sequence[Field], *, with_functions: bool = True) -> Truth:
        name, *arguments = (field.text for field in fields)
        if name in self.state.functions and with_functions:
            return self._function(name, arguments)
        if name in ("command", "builtin") and arguments and not arguments[0].startswith("-"):
            with self.deeper():
                return self._command(fields[1:], with_functions=False)
        if name in ("exit", "return", "break", "continue"):
            number = int(arguments[0][:9]) if arguments and arguments[0].isdecimal() else None
            if name in ("exit", "return") and arguments:
                self.state.status = {0: True, 1: False, None: None}.get(number)  # `$?` knows no other failure than 1.
            raise Jump(name, self.place, max(1, min(number or 1, self.loops)) if name in ("break", "continue") else 1)
        if name in ("source", ".") and arguments:
            return self._source(arguments[0], arguments[1:])
        if name == "eval":
            return self._evaluate(" ".join(arguments))
        if name in builtins.BUILTINS:
            return builtins.BUILTINS[name](arguments, self.stdin, self)
        if name == "printf" and arguments[:1] == ["-v"] and arguments[2:]:
            self.assign(arguments[1], self._output(name, arguments[2:]))
            return True
        if name in utilities.UTILITIES:
            self.stdout.append(self._output(name, arguments))
            return None if "\0" in self.stdout[-1] and name not in ("echo", "printf") else True
        self._program(fields)
        if name == "exec" and arguments:
            raise Jump("exit", self.place)
        return None

    def _output(self, name: str, arguments: Sequence[str]) -> str:
        printed = utilities.output(name, arguments, self.stdin, self)
        if printed is None:
            if name in utilities.UTILITIES and "\0" in "".join(arguments):
                return self.derived_from(*arguments)
            piped = self.unknowns.whole(self.stdin.strip())
            if piped and piped.name != "input":
                if piped.kind == "computed":
                    return self.unknown(piped.name, piped.reason)
                return self.derived_from(self.stdin)
            label = os.path.basename(name) if re.fullmatch(r"[\w./+-]{1,60}", name) else "command"
            return self.unknown(label, f"is the output of `{label}`")
        self.budget.spend(self.place, 0, characters=len(printed))
        return printed

    def _function(self, name: str, arguments: Sequence[str]) -> Truth:
        outer, self.state.arguments = self.state.arguments, arguments
        self.state.hidden += ({},)
        self._callers.append(self.place)
        try:
            with self.deeper(), self.jump_target("return"):
                self.run([self.state.functions[name]])
        finally:
            self._callers.pop()
            self._restore(self.state.hidden[-1])
            self.state.forget_declarations(self.state.hidden[-1])
            self.state.arguments, self.state.hidden = outer, self.state.hidden[:-1]
        return self.state.status

    def _evaluate(self, text: str) -> Truth:
        unknown = self.unknowns.whole(text)
        if unknown and unknown.kind == "computed":
            if unknown.name not in ("conda", "mamba", "micromamba"):
                self.not_read(f"evaluates what {unknown.reason}")
            return None
        self._run_text(text, self.place)
        return self.state.status

    def _find(self, name: str) -> str | None:
        """Locate a file. The script may be run from its folder or one above, so those are searched too."""
        path = self.path(name)
        folders = [os.path.dirname(self.place.file)]
        while len(folders) < 5:
            folders.append(os.path.dirname(folders[-1]))
        others = [os.path.normpath(os.path.join(folder, name)) for folder in folders]
        return next((one for one in (path, *others) if "\0" not in one and os.path.isfile(one)), None)

    def _source(self, name: str, arguments: Sequence[str]) -> Truth:
        if _SETUP_FILE.search(name):
            return True
        if (path := self._find(name)) is None:
            self.missing_sources.append(name)
            self.not_read(f"sources {self.unknowns.shown(name)}, which is not there")
            return None
        place, outer = self.place, self.state.arguments
        self.state.arguments = arguments or outer
        with self.jump_target("return"):
            self._run_text(read_script(path), Place(path, 1))
        self.place, self.state.arguments = place, outer if arguments else self.state.arguments
        return self.state.status

    def _program(self, fields: Sequence[Field]) -> None:
        words, state = [field.text for field in fields], self.state
        self.spend(len(state.exported) / 20)
        variables = {
            name: text for name, text in state.variables.items() if name in state.exported and isinstance(text, str)
        }
        undecided = self.undecided[-1] if self.undecided else None
        origin = self._callers[0] if self._callers else self.place
        moment = len(self.unknowns.history)
        call = Call(fields, variables, state.directory, undecided, self.loops > 0, origin, self._job, moment)
        self.calls.append(call)
        self.sleeps += os.path.basename(words[0]) == "sleep"
        if jobs := self.jobs_in(call):
            for job in jobs:
                self._submit(job)
        elif words[0] not in _ONLY_NAME_PROGRAMS and not self._inner_shell(words) and self._is_trainer(call):
            if feeder := next((word for word in words[:3] if word in _ADD_ARGUMENTS), None):
                reason = f"{feeder} makes the trainer's arguments. Import a copy with a `for` loop."
                raise unreadable(call.place, reason)
            self.trainers.append(call)
        for name, text in logins(words):
            self.secret(name, text)
        self.stdout.append(self._output(words[0], ()))

    def _submit(self, job: Job) -> None:
        outer, self._job, place = self._job, job, self.place
        self._callers.append(place)
        try:
            with self.capturing(), self._new_shell("sh", (), job.variables):
                self.state.directory = self.path(job.directory)
                self._run_text(job.command.text, job.command.place)
        finally:
            self._callers.pop()
            self._job, self.place = outer, place

    def _inner_shell(self, words: Sequence[str]) -> bool:
        """Evaluate `bash -c TEXT` or `bash FILE`, behind any wrapper. Return whether the command was one."""
        at = next((at for at, word in enumerate(words) if os.path.basename(word) in _SHELLS), None)
        if at is None and not words[0].endswith(".sh"):
            return False
        rest, options = list(words[0 if at is None else at + 1 :]), ""
        while rest and rest[0].startswith("-"):
            option = rest.pop(0)
            if not option.startswith("--"):
                options += option
            if options.endswith("o"):
                del rest[:1]
        if "c" not in options and (not rest or "s" in options):
            if self.unknowns.whole(self.stdin.strip()):
                return False
            text, start, script, arguments = self.stdin, self.place, "bash", rest
            self.stdin = self.unknown("input", "is read while the script runs")
        elif not rest:
            return False
        elif "c" in options:
            text, start, script, arguments = rest[0], self.place, "".join(rest[1:2]) or "bash", rest[2:]
        elif path := self._find(rest[0]):
            text, start, script, arguments = read_script(path), Place(path, 1), path, rest[1:]
        else:
            message = f"{self.place} runs {self.unknowns.shown(rest[0])}, which is not there, and so was not read."
            self.findings.append(warning("missing-source", message))
            return True
        assignments = (word.partition("=") for word in words[:at] if re.match(r"[A-Z_]\w*=", word))
        with self._new_shell(script, arguments, {name: value for name, _, value in assignments}):
            self._run_text(text, start)
        return True

    @contextlib.contextmanager
    def _new_shell(self, script: str, arguments: Sequence[str], added: Mapping[str, str]) -> Iterator[None]:
        """Enter another process, which has only the exported variables and those that are added."""
        with self.subshell():
            kept = self.state.exported | {"HOME", "USER", *self.given}
            variables = {name: value for name, value in self.state.variables.items() if name in kept}
            self.state = replace(self.state, script=script, arguments=arguments, variables=variables, hidden=())
            self.state.attributes, self.state.references, self.state.options = {}, {}, frozenset()
            for name, value in added.items():
                self.assign(name, value)
                self.state.exported |= {name}
            yield
