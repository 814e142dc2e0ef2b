"""One data set as a stream of problems, each with its final prompt."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rlrun import envs
from rlrun.envs import templates
from rlrun.envs.columns import Chosen, Columns, UnusedColumnsError
from rlrun.envs.data import Message, Problem
from rlrun.envs.files import BadDataError, is_table, is_unicode, read_rows
from rlrun.envs.layout import Split
from rlrun.findings import RlrunError, error

_ONE_CHOICE = re.compile(r"((option|choice)[ _-]?)?[a-j0-9]")
_AFTER_THE_PROMPT = (*templates.CHOICES, "input", "starter_code")


class Read(NamedTuple):
    """A problem, and where it was read."""

    problem: Problem
    messages: list[dict[str, str]]
    """The prompt, with its template and its system turn."""
    text: str
    """`Problem.as_text`."""
    origin: Path | str
    place: str
    chosen: Chosen


class UnusedColumnsFoundError(RlrunError):
    """A refusal whose fix is an override, which only the planner can write."""

    def __init__(self, message: str, key: str, cause: UnusedColumnsError) -> None:
        super().__init__(error("unused-column", message, key))
        self.columns, self.are_media = cause.columns, cause.are_media

    def template(self, given: str | None) -> str:
        """Return a template that would use the columns: a context before the prompt, and choices after it."""
        lettered = [f"{name[-1].upper()}. {{{name}}}" for name in self.columns if _ONE_CHOICE.fullmatch(name)]
        others = [name for name in self.columns if not _ONE_CHOICE.fullmatch(name)]
        before = [f"{{{name}}}" for name in others if name not in _AFTER_THE_PROMPT]
        after = [*(f"{{{name}}}" for name in others if name in _AFTER_THE_PROMPT), "\n".join(lettered)]
        given = given or "{prompt}"
        middle = "{prompt}" if "{prompt}" in given else given
        return given.replace(middle, "\n\n".join(filter(None, [*before, middle, *after])), 1)


@dataclass(frozen=True)
class Source:
    """Where a data set's problems come from, and how their prompts are built."""

    split: Split
    origins: tuple[Path | str, ...]
    """Files, and the names of built-in data sets."""
    columns: Columns = field(default_factory=Columns)
    system_prompt: str | None = None
    encoding: str = "utf-8"
    name: str = ""

    @property
    def key(self) -> str:
        return f"env.{self.split}_data" + (f".{self.name}" if self.name else "")

    @property
    def files(self) -> list[Path]:
        return [origin for origin in self.origins if isinstance(origin, Path)]

    def read(self) -> Iterator[Read]:
        first = None
        for origin in self.origins:
            try:
                for place, problem, chosen in self._problems(origin, first):
                    first, text = first or chosen, problem.as_text()
                    if not (text.isascii() or is_unicode(text)):
                        raise BadDataError(place, r"has half of a character, such as \ud83d. Fix or remove it")
                    yield Read(problem, self._chat(problem, origin), text, origin, place, chosen)
                if not first and origin is self.origins[-1]:  # Spark and `datasets` write empty shards.
                    raise BadDataError(None, "has no rows. Each needs a prompt and an answer")
            except BadDataError as bad:
                message = f"{origin}{bad}" + ("" if str(bad).endswith((".", "?")) else ".")
                if isinstance(bad, UnusedColumnsError):
                    raise UnusedColumnsFoundError(message, self.key, bad) from bad
                message = message.replace(" env.", f" {self.key}.") if self.name else message
                raise RlrunError(error("bad-data", message, self.key)) from bad

    def _problems(self, origin: Path | str, first: Chosen | None) -> Iterator[tuple[str, Problem, Chosen]]:
        if isinstance(origin, str):
            yield from self._built_in(origin)
            return
        chosen, are_cells = None, is_table(origin)
        for place, row in read_rows(origin, self.columns.is_header, self.encoding):
            chosen = chosen or _like_the_first(self.columns.choose(row, place), first)
            yield place, self.columns.problem(row, chosen, place, are_cells=are_cells), chosen

    def _built_in(self, name: str) -> Iterator[tuple[str, Problem, Chosen]]:
        data, template = envs.load(name, None), self.columns.template
        if template and templates.PROMPT not in templates.names_in(template):
            raise BadDataError(None, "is built in, and its prompt template has no {prompt}. Add it")
        return (("", problem, Chosen()) for problem in (data.train if self.split == "train" else data.held_out))

    def _chat(self, problem: Problem, origin: Path | str) -> list[dict[str, str]]:
        messages, template = problem.prompt, self.columns.template
        if template and (problem.is_text or problem.parts or isinstance(origin, str)):
            text = templates.fill(template, {**problem.parts, templates.PROMPT: messages[-1].content})
            messages = (*messages[:-1], Message("user", text))
        if self.system_prompt and messages[0].role != "system":
            messages = (Message("system", self.system_prompt), *messages)
        return [{"role": role, "content": content} for role, content in messages]


def _like_the_first(chosen: Chosen, first: Chosen | None) -> Chosen:
    """Give every file of a set the prompts that one file of all its rows would have."""
    if first is None:
        return chosen
    if differing := ", ".join(sorted(set(first.in_template) ^ set(chosen.in_template))):
        raise BadDataError(
            None, f"and the files before it do not all have {differing}, which the prompt template names"
        )
    return chosen._replace(are_numbered=first.are_numbered)
