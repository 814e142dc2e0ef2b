"""A random model and a tokenizer for it, made here, for runs that download nothing."""

from __future__ import annotations

import ast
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
from rlrun.envs.layout import ENV_FOLDER
from rlrun.runtime.files import follow_umask
from rlrun.store.layout import agent_folder

END, UNKNOWN = "<end>", "<unknown>"


def create_model(folder: Path, architecture: Architecture, problems: Sequence[Problem], seed: int) -> None:
    """Save the model as any other, so that adapters trained on it have a base to be loaded on."""
    if folder.exists():
        return
    tokenizer = _word_tokenizer(problems, folder.parent / ENV_FOLDER)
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


def _word_tokenizer(problems: Sequence[Problem], env_folder: Path) -> transformers.PreTrainedTokenizerFast:
    splitter = tokenizers.pre_tokenizers.Whitespace()
    texts = {message.content for problem in problems for message in problem.prompt}
    texts |= {str(json.loads(problem.for_reward)[0]) for problem in problems}
    texts |= {text for file in env_folder.glob(f"{agent_folder(0)}*/**/*.py") for text in _quoted_in(file)}
    words = sorted({word for text in texts for word, _ in splitter.pre_tokenize_str(text)})
    vocabulary = {word: number for number, word in enumerate([END, UNKNOWN, *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=UNKNOWN))
    tokenizer.pre_tokenizer = splitter
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, unk_token=UNKNOWN)


def _quoted_in(file: Path) -> list[str]:
    """Return the texts in an env's source, less its docstrings. They hold most words that it will say."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):
        return []
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return [value for value in constants if isinstance(value, str)]
