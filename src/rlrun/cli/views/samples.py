"""Samples, and the trials of a reward, in the terminal. No text of a model's starts a line, or reaches it raw."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from rlrun.cli import output
from rlrun.findings import count
from rlrun.report.samples import Sample, after_prompt

_HEAD, _TAIL = 240, 360
"""Characters shown of a long text. Its end has the answer."""
_FINISHES = {"stop": "", "length": "cut off", "turns": "out of turns"}
_ROLES = {"assistant": "model", "user": "env"}


def print_group(group: Sequence[Sample], stream: TextIO, *, full: bool) -> None:
    first = group[0]
    print(output.printable(f"step {first['step']}, group {first['group']} of {first['source']}"), file=stream)
    texts = {"prompt": first["prompt"], "answer": first["answer"]}
    print_texts([([name], as_text(text)) for name, text in texts.items() if text is not None], stream, full=full)
    rows = []
    for sample in group:
        ending = str(_FINISHES.get(sample["finish"], sample["finish"]))
        cells = [figure(sample["score"]), count(sample["tokens"], "token"), ending, parts(sample["parts"])]
        failure = f"\n(the reward {sample['failure']})" if sample["failure"] else ""
        if "messages" not in sample:
            rows.append((cells, sample["response"] + failure))
            continue
        for role, text in [*turns(after_prompt(sample)), *([([""], failure.strip())] if failure else [])]:
            rows.append(([*cells, *role], text))
            cells = [""] * len(cells)
    print_texts(rows, stream, full=full)


def turns(messages: Sequence[Mapping[str, Any]]) -> list[tuple[list[str], str]]:
    return [([_ROLES.get(one["role"], one["role"])], one["content"]) for one in messages]


def print_prompts(prompts: Sequence[Mapping[str, Any]], steps: Sequence[int], stream: TextIO, *, full: bool) -> None:
    rows = [["pass rate", "score", "samples", "tokens", "cut off", "prompt"]]
    for row in prompts:
        figures = f"{row['pass_rate']:.0%}", figure(row["score"]), str(row["samples"]), f"{row['tokens']:.0f}"
        text, room = " ".join(row["prompt"].split()), output.width() - 48
        rows.append([*figures, f"{row['truncated']:.0%}", text if full or len(text) <= room else f"{text[:room]}..."])
    output.print_table(rows, stream)
    never, always = (sum(row["pass_rate"] == rate for row in prompts) for rate in (0, 1))
    when = f"at step {steps[0]}" if len(steps) == 1 else f"in steps {steps[0]} to {steps[-1]}"
    tally = f"{never:,} never passed, {len(prompts) - never - always:,} sometimes and {always:,} always"
    print(f"\nOf {count(len(prompts), 'prompt')} {when}, {tally}. A sample passes with a score of 1.", file=stream)


def print_texts(rows: Sequence[tuple[Sequence[str], str]], stream: TextIO, *, full: bool) -> None:
    """Print rows of a few cells and a text, which may take many lines."""
    cells = [[output.printable(cell) for cell in row] for row, _ in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row, (_, text) in zip(cells, rows, strict=True):
        label = "".join(f"  {cell:{width}}" for cell, width in zip(row, widths, strict=True) if width)
        for line in (text if full else _shortened(text)).split("\n"):
            margin = f"{label} | "
            hanging = f"{' ' * len(label)} | "
            print(margin + output.wrapped(output.printable(line), stream, hanging), file=stream)
            label = " " * len(label)


def figure(value: float | str) -> str:
    return f"{float(value):.4g}"


def parts(values: Mapping[str, float | str]) -> str:
    return " ".join(f"{name}={figure(value)}" for name, value in values.items())


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shortened(text: str) -> str:
    hidden = len(text) - _HEAD - _TAIL
    return f"{text[:_HEAD]}\n[{hidden:,} more characters; --full shows them]\n{text[-_TAIL:]}" if hidden > 100 else text
