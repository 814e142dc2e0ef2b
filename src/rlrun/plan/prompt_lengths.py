"""Counting, before a launch, the prompts that the trainer would leave out as too long."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from functools import cache

from rlrun.backends.base import Backend, Facts, TooLong
from rlrun.config.schema import Run
from rlrun.envs.sources import Data
from rlrun.findings import Finding, RlrunError, error, warning
from rlrun.probe import downloads, tokenizer
from rlrun.probe.hub import Cache
from rlrun.probe.needs import Pretrained
from rlrun.store.hub_cache import cache_of

_TEMPLATE_TOKENS = 400
"""More than a chat template adds. Beyond that, a token is at least a byte, so short prompts need no tokenizer."""
_BATCH = 1024


class PromptCounter:
    """Once for all the points of a sweep that share their data, tokenizer and limit."""

    def __init__(self, *, may_download: bool) -> None:
        self._may_download = may_download
        self._count, self._download = cache(_count), cache(_download)

    def too_long(self, run: Run, backend: Backend, data: Data) -> TooLong | None:
        """None where the tokenizer is not at hand."""
        context = run.model.architecture and run.model.architecture.context_tokens
        limit = min(filter(None, [backend.prompt_limit(run), context - 1 if context else None]), default=None)
        longest = max(scan.longest_prompt_bytes for scan in (data.train, data.eval) if scan)
        if limit is None or longest + _TEMPLATE_TOKENS <= limit:
            return TooLong(0, 0, limit or 0, 0)
        found = tokenizer.WORDS if run.model.from_scratch else self._tokenizer(run, backend)
        return self._count(data, found, limit) if found else None

    def _tokenizer(self, run: Run, backend: Backend) -> tokenizer.Tokenizer | None:
        source, variables = run.model.tokenizer or run.model.path, run.backend.variables
        if source and self._may_download and (shared := cache_of(run)):
            self._download(source, shared, variables.get("HF_ENDPOINT"))
        return tokenizer.find(source, Cache.of(variables), backend.template_kwargs(run))


def check(run: Run, facts: Facts) -> Iterator[Finding]:
    if not (facts.env and (long := facts.too_long) and (long.train or long.eval)):
        return
    data, rollout = facts.env.data, run.rollout
    is_trained, is_evaluated = not run.evaluates_only, bool(run.run.eval_every or run.evaluates_only)
    is_most = (is_trained and 2 * long.train > data.train_rows) or (is_evaluated and 2 * long.eval > data.eval_rows)
    is_too_few = is_trained and data.train_rows - long.train < run.algorithm.prompts_per_step <= data.train_rows
    fix = f"rollout.max_prompt_tokens={long.longest}"
    if rollout.max_total_tokens and rollout.max_total_tokens < (
        total := long.longest + (rollout.max_response_tokens or 1)
    ):
        fix += f" rollout.max_total_tokens={total}"
    message = (
        f"{long.train:,} of the {data.train_rows:,} training prompts and {long.eval:,} of the {data.eval_rows:,} "
        f"held-out ones have over {long.limit:,} tokens, and would be left out. Use {fix}."
    )
    yield (error if is_most or is_too_few else warning)("prompts-too-long", message, "rollout.max_prompt_tokens")


def _count(data: Data, found: tokenizer.Tokenizer, limit: int) -> TooLong | None:
    over, longest = Counter[str](), 0
    doubtful = (
        example
        for example in data.examples()
        if sum(len(message["content"].encode()) for message in example.messages) + _TEMPLATE_TOKENS > limit
    )
    try:
        while batch := list(itertools.islice(doubtful, _BATCH)):
            lengths = found.lengths([example.messages for example in batch])
            over.update(example.split for example, length in zip(batch, lengths, strict=True) if length > limit)
            longest = max(longest, *lengths)
    except tokenizer.UnreadableError:
        return None
    return TooLong(over["train"], over["eval"], limit, longest)


def _download(source: str, shared: Cache, endpoint: str | None) -> None:
    need = Pretrained("model.tokenizer", source, weights=False, tokenizer=True)
    if need.is_on_the_hub and not need.is_in(shared):
        with contextlib.suppress(RlrunError):  # The check of the model itself says why.
            downloads.download_model(need, shared, endpoint)
