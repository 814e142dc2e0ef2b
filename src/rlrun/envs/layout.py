"""How a backend wants a portable env's data written."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

ENV_FOLDER = "env"
"""In a run folder: the data, the reward and the adapters."""

Split = Literal["train", "eval"]


class Example(NamedTuple):
    """One problem, ready for a backend to turn into a row."""

    messages: list[dict[str, str]]
    problem: str
    """To be handed to the reward runner as it is."""
    index: int  # type: ignore[assignment]
    split: Split


@dataclass(frozen=True)
class Layout:
    """The file format and row format in which a backend reads data."""

    format: Literal["jsonl", "parquet"]
    row: Callable[[Example], dict[str, Any]]
    """A pure function, which gives every row the same keys and types."""

    def train(self, run_dir: Path) -> Path:
        return run_dir / ENV_FOLDER / self.file_name("train")

    def eval(self, run_dir: Path) -> Path:
        return run_dir / ENV_FOLDER / self.file_name("eval")

    def file_name(self, split: Split) -> str:
        return f"{split}.{self.format}"
