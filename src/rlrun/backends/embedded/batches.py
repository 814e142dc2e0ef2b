"""How much the embedded trainer puts through the model at once. The trainer and the memory estimate share this."""

from __future__ import annotations

from dataclasses import dataclass

PACK_TOKENS, MAX_PACK_TOKENS = 1024, 16384
"""The tokens of a training pass: on a CPU, and at most on a GPU, which a larger pass would keep no busier."""
CACHE_TOKENS_PER_PACK_TOKEN = 32
"""Decoding keeps only keys and values, so it has room for many more tokens than a training pass."""
ROWS, MAX_ROWS = 128, 1024


@dataclass(frozen=True)
class Batches:
    """The limits of a training pass, and of the batch that is being decoded."""

    pack_tokens: int = PACK_TOKENS
    pack_samples: int | None = None

    @property
    def cache_tokens(self) -> int:
        return CACHE_TOKENS_PER_PACK_TOKEN * self.pack_tokens

    @property
    def rows(self) -> int:
        """The most samples that are decoded at once: each holds a row of logits."""
        return min(max(ROWS * self.pack_tokens // PACK_TOKENS, ROWS), MAX_ROWS)

    def trie_tokens(self, longest_prompt: int) -> int:
        """Return the room of one trie. With room for only one long prompt, it would share nothing."""
        return max(self.pack_tokens, 2 * longest_prompt)

    def slots(self, prompts: int, samples: int, prompt_tokens: int, own_tokens: int) -> tuple[int, int]:
        """Return how many prompts and how many samples the cache holds at once."""
        # A group's longest sample keeps its prompt there after the rest have left, so there are prompts to spare.
        prompts_a_row = min(2 * prompts / samples, 1)
        on_average = int(self.cache_tokens // (own_tokens + prompts_a_row * prompt_tokens))
        beside_one_prompt = (self.cache_tokens - prompt_tokens) // own_tokens
        rows = max(min(on_average, beside_one_prompt, self.rows, samples), 1)
        left = self.cache_tokens - rows * own_tokens
        return max(min(left // prompt_tokens, prompts, rows), 1), rows
