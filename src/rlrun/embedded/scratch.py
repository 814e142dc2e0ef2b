"""A random model and a tokenizer for it, made here, for runs that download nothing."""

from __future__ import annotations

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import tokenizers
import torch
import transformers

from rlrun.backends.embedded.options import SCRATCH_FIELDS
from rlrun.config.architecture import Architecture
from rlrun.embedded.prompts import Problem
from rlrun.runtime.files import follow_umask

END, UNKNOWN = "<end>", "<unknown>"


def create_model(folder: Path, architecture: Architecture, problems: Sequence[Problem], seed: int) -> None:
    """Save the model as any other, so that adapters trained on it have a base to be loaded on."""
    if folder.exists():
        return
    tokenizer = _word_tokenizer(problems)
    config = transformers.AutoConfig.for_model(
        architecture.family,
        vocab_size=len(tokenizer),
        **{theirs: getattr(architecture, ours) for ours, theirs in SCRATCH_FIELDS.items()},
        bos_token_id=None,
        pad_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(seed)
    partial = folder.with_name(f".{folder.name}")
    shutil.rmtree(partial, ignore_errors=True)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(partial)
    tokenizer.save_pretrained(partial)
    follow_umask(partial)
    partial.rename(folder)


def _word_tokenizer(problems: Sequence[Problem]) -> transformers.PreTrainedTokenizerFast:
    splitter = tokenizers.pre_tokenizers.Whitespace()
    texts = {message.content for problem in problems for message in problem.prompt}
    texts |= {str(json.loads(problem.for_reward)[0]) for problem in problems}
    words = sorted({word for text in texts for word, _ in splitter.pre_tokenize_str(text)})
    vocabulary = {word: number for number, word in enumerate([END, UNKNOWN, *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=UNKNOWN))
    tokenizer.pre_tokenizer = splitter
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, unk_token=UNKNOWN)
