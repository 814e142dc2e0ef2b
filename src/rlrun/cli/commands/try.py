"""Try an env with no GPU and no weights: one prompt as the model will see it, and the reward of some responses.

With no --response it tries the right answer, an empty reply, the prompt echoed and another row's answer.
With an interaction or tools, the responses are the turns of one episode. With none, you play it on the terminal.

rlrun try env.train_data=problems.jsonl env.reward=reward.py
rlrun try model=qwen3_4b env=gsm8k --row 3 --response 'The answer is 72.'
rlrun try model=tiny env=guess --response 4 --response 2"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rlrun.cli import output
from rlrun.cli.arguments import Options, Parser, at_least
from rlrun.cli.views.samples import as_text, figure, parts, print_texts, turns
from rlrun.findings import count
from rlrun.plan.trying import Tried, try_env
from rlrun.report.samples import after_prompt


def parser() -> Parser:
    parser = Parser("rlrun try", __doc__)
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="as for `train`")
    parser.add_argument("--row", type=at_least(0), default=0, metavar="N", help="the row of env.train_data, from 0")
    parser.add_argument("--set", metavar="NAME", help="the named set to take the row from; by default the first")
    summary = "a response to grade; may be repeated. Write --response=TEXT if it starts with a dash"
    parser.add_argument("--response", action="append", default=[], metavar="TEXT", help=summary)
    parser.add_composition()
    parser.add_json()
    return parser


def run(options: Options) -> int:
    by_hand = _ByHand() if sys.stdin.isatty() and not options.json else None
    tried = try_env(options.request(), options.row, options.response, options.set, by_hand)
    if options.json:
        output.print_json(tried.to_json())
    else:
        _print(tried, options.row)
    return output.REFUSED if any(finding.level in ("error", "needs") for finding in tried.findings) else 0


class _ByHand:
    """Shows what the env has said since the last turn, and reads the next from the terminal."""

    def __init__(self) -> None:
        self._shown = 0

    def __call__(self, messages: Sequence[Mapping[str, Any]]) -> str | None:
        if not self._shown:
            print("Type each turn on a line. Ctrl-D ends the episode.")
        print_texts(turns(messages[self._shown :]), sys.stdout, full=True)
        self._shown = len(messages) + 1
        try:
            return input("> ")
        except EOFError:
            print()
            return None


def _print(tried: Tried, row: int) -> None:
    length = "" if tried.tokens is None else f", {count(tried.tokens, 'token')}"
    print(f"Row {row}{length}:")
    answer = [] if tried.answer is None and tried.transcript else [(["answer"], as_text(tried.answer))]
    print_texts([(["prompt"], tried.prompt), *answer], sys.stdout, full=True)
    if episode := tried.transcript:
        state = "unfinished after" if episode["finish"] == "turns" else "of"
        print(f"\nThe episode, {state} {count(episode['turns'], 'turn')}:")
        print_texts(turns(after_prompt(episode)), sys.stdout, full=True)
    if tried.trials:
        print("\nScores:")
    rows = [
        (
            ["failed" if trial.score is None else figure(trial.score), parts(trial.parts), trial.kind],
            trial.response + (f"\n(the reward {trial.failure})" if trial.failure else ""),
        )
        for trial in tried.trials
    ]
    print_texts(rows, sys.stdout, full=True)
    if tried.findings:
        print()
        output.print_findings(tried.findings, sys.stdout)
