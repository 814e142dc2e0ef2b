"""One task for every trainer: a tiny tied Llama is to say "7" as often as it can."""

import json
from pathlib import Path
from statistics import fmean

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.helpers import write

PROMPTS, GROUP, PROMPT_TOKENS, RESPONSE_TOKENS = 4, 4, 5, 8
SAMPLES = PROMPTS * GROUP
HELD_OUT = ("9 8", "9 9")
SETTINGS = (
    *("model=hf", "model.path=weights", "model.lora.rank=0"),
    *("env=custom", "env.train_data=problems.csv", "env.eval_data=held_out.csv", "env.reward=reward.py:score"),
    *(f"algorithm.prompts_per_step={PROMPTS}", f"algorithm.group_size={GROUP}", "algorithm.minibatches=2"),
    # Every prompt is at its limit, so an engine with a token less of room would show.
    *(f"rollout.max_prompt_tokens={PROMPT_TOKENS}", f"rollout.max_response_tokens={RESPONSE_TOKENS}"),
)


def write_model(folder="weights"):
    """Two random layers and sixteen words, in numbers that bf16 holds exactly."""
    words = ["<unk>", "<eos>", "<pad>", "<bos>", "user", "assistant", *"0123456789"]
    splitter = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=splitter, **special)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }} {{ m.content }} <eos> {% endfor %}assistant "
    tokenizer.save_pretrained(folder)
    # vLLM's CPU attention has no heads narrower than 32.
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(words), "eos_token_id": 1, "pad_token_id": 2, "bos_token_id": 3}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**shape, **tokens, tie_word_embeddings=True)).bfloat16().save_pretrained(folder)


def write_problems(questions):
    for name, rows in (("problems.csv", questions), ("held_out.csv", HELD_OUT)):
        write(name, "\n".join(["question,answer,row", *(f"{row},7,{at}" for at, row in enumerate(rows))]))


def weights_of(folder):
    """All in one vector, as transformers loads them."""
    assert json.loads(Path(folder, "config.json").read_text())["tie_word_embeddings"]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def held_out_score(folder):
    """Of transformers' own greedy answers."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    chats = [[{"role": "user", "content": question}] for question in HELD_OUT]
    prompts = tokenizer.apply_chat_template(chats, return_tensors="pt")["input_ids"]
    answers = model.generate(prompts, max_new_tokens=RESPONSE_TOKENS, do_sample=False)[:, PROMPT_TOKENS:]
    return fmean(tokenizer.decode(answer).split().count("7") / RESPONSE_TOKENS for answer in answers)
