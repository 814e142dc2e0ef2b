"""Writes small stand-ins for the headline's inputs into the current folder: python headline.py CHECKOUT SIZES"""

import base64
import json
import sys
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import torch
from pyarrow import parquet
from tokenizers import Tokenizer, models
from transformers import NemotronHConfig, NemotronHForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS, END = 1000, 2
"""Megatron's TikTokenizer puts these before its vocabulary."""
DAPO_ROWS = 17_917
"""The agent counts on so many."""


def write_tokenizer(size):
    """Gives each token's id."""
    tokens = [*(bytes([byte]) for byte in range(256)), b"<answer>", b"</answer>"]
    tokens += [f"spare{number}".encode() for number in range(size - SPECIAL_TOKENS - len(tokens))]
    encoded = (base64.b64encode(token).decode() for token in tokens)
    rows = [{"rank": rank, "token_bytes": text, "token_str": None} for rank, text in enumerate(encoded)]
    Path("tiktoken.json").write_text(json.dumps(rows))
    return {token: SPECIAL_TOKENS + rank for rank, token in enumerate(tokens)}


@torch.no_grad()
def write_model(sizes, ids):
    """A random hybrid that guesses 1 or 2 in answer tags: each token's embedding names those that may follow it."""
    torch.manual_seed(0)
    model = NemotronHForCausalLM(NemotronHConfig(**sizes))
    embedding, output = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    chain = [slice(None), [ids[b"<answer>"]], [ids[b"1"], ids[b"2"]], [ids[b"</answer>"]], [END]]
    for place, (tokens, successors) in enumerate(pairwise(chain)):
        embedding[tokens] = torch.eye(sizes["hidden_size"])[place]
        output[successors, place] = 2
    model.to(torch.bfloat16).save_pretrained("weights")
    words = Tokenizer(models.WordLevel({"<unk>": 0, "<s>": 1, "</s>": END}, unk_token="<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained("weights")


def write_checkout(real):
    """Links to the real one, beside data sets: `load_dataset` tries a name as a folder first."""
    Path("checkout").mkdir()
    for entry in Path(real).glob("[!.]*"):
        Path("checkout", entry.name).symlink_to(entry)
    sums = [
        {
            "prompt": [{"role": "user", "content": f"{index % 2}+1=?"}],
            "reward_model": {"ground_truth": str(index % 2 + 1)},
            "extra_info": {"index": str(index)},
        }
        for index in range(DAPO_ROWS)
    ]
    aime = [{"ID": "a", "Problem": "1+1=?", "Answer": 2}]
    for name, rows in {"BytedTsinghua-SIA/DAPO-Math-17k": sums, "Maxwell-Jia/AIME_2024": aime}.items():
        Path("checkout", name).mkdir(parents=True)
        parquet.write_table(pa.Table.from_pylist(rows), Path("checkout", name, "train.parquet"))


if __name__ == "__main__":
    given = json.loads(sys.argv[2])
    write_model(given, write_tokenizer(given["vocab_size"]))
    write_checkout(sys.argv[1])
