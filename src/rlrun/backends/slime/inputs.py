"""What slime needs of this machine: its Megatron, and prompt files that it reads whole."""

from __future__ import annotations

import codecs
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlrun.findings import Finding, RlrunError, did_you_mean, error, needs, warning

SUFFIXES = (".jsonl", ".parquet")


def is_unfilled(text: str) -> bool:
    """Whether a value is built from a missing site value, which is reported on its own account."""
    return "<site." in text


def rows(path: str, key: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row of a JSON Lines file, after its line number. A bad line is an RlrunError."""

    def refuse(number: int, problem: str) -> RlrunError:
        return RlrunError(error("bad-data", f"{path}, line {number}, {problem}. Fix or remove that line.", key))

    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            try:
                text = line.decode("utf-8-sig" if number == 1 else "utf-8").strip()
                row = json.loads(text) if text else None
            except UnicodeDecodeError as problem:
                raise refuse(number, "is not UTF-8") from problem
            except json.JSONDecodeError as problem:
                raise refuse(number, f"is not JSON ({problem.msg}: column {problem.colno})") from problem
            if isinstance(row, dict):
                yield number, row
            elif text:
                raise refuse(number, "is not a JSON object")


@dataclass(frozen=True)
class PromptFile:
    """slime skips a bad line with only a print, and meets a missing field once the GPUs are taken."""

    key: str
    path: str
    fields: tuple[tuple[str, str], ...] = ()
    """The fields that every row must have, each after the native key that names it."""

    def check(self, *, use_network: bool) -> Finding | None:
        if not os.path.exists(self.path):
            return None  # Its SitePath reports that.
        subject = f"{self.key} is {self.path}"
        if not (os.path.isfile(self.path) and self.path.endswith(SUFFIXES)):
            return error("bad-data", f"{subject}, but slime reads only a {' or '.join(SUFFIXES)} file.", self.key)
        try:
            return self._check_rows(subject) if self.path.endswith(".jsonl") else None
        except RlrunError as problem:
            return problem.findings[0]
        except OSError as problem:
            return needs("missing-path", f"{subject}, which cannot be read: {problem.strerror}.", self.key)

    def _check_rows(self, subject: str) -> Finding | None:
        number = 0
        for number, row in rows(self.path, self.key):
            for named_by, field in self.fields:
                if field not in row:
                    message = (
                        f"{self.path}, line {number}, has no field {field}. Add it, or name another with "
                        f"{named_by}=FIELD.{did_you_mean(field, row, f'{named_by}=')}"
                    )
                    return error("bad-data", message, self.key, named_by)
        if not number:
            return error("bad-data", f"{subject}, which has no rows. Write one JSON object a line.", self.key)
        with open(self.path, "rb") as file:
            if file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8:
                message = f"{subject}, which starts with a byte order mark, so slime skips line 1. Save it without one."
                return warning("byte-order-mark", message, self.key)
        return None


@dataclass(frozen=True)
class MegatronCheckout:
    """slime imports `megatron.training`, from a clone of Megatron-LM with slime's patch."""

    search_path: str
    directory: str
    """Where the trainer starts."""
    key: str = "backend.variables.PYTHONPATH"

    def check(self, *, use_network: bool) -> Finding | None:
        folders = (os.path.join(self.directory, folder) for folder in self.search_path.split(os.pathsep))
        if is_unfilled(self.search_path) or any(os.path.isdir(f"{folder}/megatron/training") for folder in folders):
            return None
        message = (
            f"The trainer's PYTHONPATH is {self.search_path}, which has no clone of Megatron-LM. Set "
            "values.megatron_checkout in the site file (`rlrun init`), or add site.megatron_checkout=PATH."
        )
        return needs("missing-path", message, "backend.variables.PYTHONPATH", "site.megatron_checkout")
