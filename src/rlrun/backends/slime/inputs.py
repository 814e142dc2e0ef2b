"""What slime needs of this machine: its Megatron, and prompt files that it reads whole."""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from rlrun.config.overrides import format_value
from rlrun.envs.files import BadDataError, read_rows
from rlrun.findings import Finding, RlrunError, did_you_mean, error, needs, warning

SUFFIXES = (".jsonl", ".parquet")
_SLICE = re.compile(r"@\[-?\d*:-?\d*\]$")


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
    """slime's utils/data.py skips a bad line with only a print, and meets a missing field once the GPUs are taken."""

    key: str
    path: str
    fields: tuple[tuple[str, str], ...] = ()
    """The fields that every row must have, each after the native key that names it. The prompt's is first."""
    least_rows: int = 1
    untemplated_model: str | None = None
    """The model's folder, if slime takes the prompts as they are."""

    def check(self, *, use_network: bool) -> Finding | None:
        subject = f"{self.key} is {self.path}"
        if not os.path.exists(self.path):
            return self._check_slice(subject)  # Otherwise its SitePath reports that.
        if not (os.path.isfile(self.path) and self.path.endswith(SUFFIXES)):
            return error("bad-data", f"{subject}, but slime reads only a {' or '.join(SUFFIXES)} file.", self.key)
        try:
            return self._check_rows(subject) or self._check_byte_order_mark(subject)
        except RlrunError as problem:
            return problem.findings[0]
        except ImportError:  # Only the extra `data` reads Parquet; slime's own interpreter has what it takes.
            return None
        except BadDataError as problem:
            return error("bad-data", f"{self.path}{problem}.", self.key)
        except OSError as problem:
            return needs("missing-path", f"{subject}, which cannot be read: {problem.strerror}.", self.key)

    def _check_slice(self, subject: str) -> Finding | None:
        if (whole := _SLICE.sub("", self.path)) == self.path:
            return None
        message = (
            f"{subject}, but rlrun knows a run by its files, and so takes no slice of one. Save those rows as a file "
            f"of their own, or take them all. Use {self.key}={format_value(whole)}."
        )
        return error("bad-data", message, self.key)

    def _placed_rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        if self.path.endswith(".jsonl"):
            return ((f"line {number}", row) for number, row in rows(self.path, self.key))
        # All rows of a table have the same fields.
        return islice(read_rows(Path(self.path), any), self.least_rows)

    def _check_rows(self, subject: str) -> Finding | None:
        total, wants_chats = 0, self._model_has_processor()
        for place, row in self._placed_rows():
            total += 1
            if finding := self._check_fields(place, row) or (self._check_chat(place, row) if wants_chats else None):
                return finding
        if not total:
            return error("bad-data", f"{subject}, which has no rows. Write one JSON object a line.", self.key)
        if total < self.least_rows:  # rollout/data_source.py would repeat prompts, and an epoch has no rollout.
            message = (
                f"A step takes {self.least_rows} prompts, but {self.path} has {total}. "
                f"Try algorithm.prompts_per_step={total}."
            )
            return warning("too-few-prompts", message, "algorithm.prompts_per_step", self.key)
        return None

    def _check_fields(self, place: str, row: dict[str, Any]) -> Finding | None:
        for named_by, field in self.fields:
            if field not in row:
                hint = did_you_mean(field, row, f"{named_by}=") or (
                    " slime reads no nested field, but with env.reward, env.answer_column can name one."
                    if any(isinstance(value, dict) for value in row.values())
                    else ""
                )
                message = f"{self.path}, {place}, has no field {field}. Add it, or name another with {named_by}=FIELD."
                return error("bad-data", message + hint, self.key, named_by)
        return None

    def _model_has_processor(self) -> bool:
        folder = self.untemplated_model
        return bool(folder and self.fields) and os.path.isfile(f"{folder}/preprocessor_config.json")

    def _check_chat(self, place: str, row: dict[str, Any]) -> Finding | None:
        if isinstance(row[self.fields[0][1]], list):
            return None
        key = "native.slime.apply-chat-template"
        message = (
            f"{self.path}, {place}, has a prompt of plain text, but for a model that also takes images slime needs a "
            f"list of messages. Add {key}=true."
        )
        return error("bad-data", message, self.key, key)

    def _check_byte_order_mark(self, subject: str) -> Finding | None:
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
