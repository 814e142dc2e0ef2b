import subprocess

import pytest
import torch
import transformers

from rlrun.embedded.trainer import Trainer
from rlrun.runtime import inheritance
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import freeze
from tests.helpers import TINY, job

SMALL = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": None, "initializer_range": 0.2}
FAMILIES = {
    "llama": {"num_key_value_heads": 2},
    "qwen2": {"num_key_value_heads": 2},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 8},
    "gpt2": {},
    # Its keys are wider than its values.
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "v_head_dim": 4}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "first_k_dense_replace": 2},
    "mistral": {"num_key_value_heads": 2, "sliding_window": 8},
    "gemma2": {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 8},
    "doge": {"keep_window_size": 12},  # Longer than the trial of shared prefixes.
    "bloom": {},
    "mamba": {"state_size": 4},
}


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


@pytest.fixture
def small_model():
    def build(family):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SMALL | FAMILIES[family])
        return transformers.AutoModelForCausalLM.from_config(config).eval()

    return build


@pytest.fixture
def trainer():
    """The trainer of a frozen run, in this process."""

    def build(*overrides, base=TINY):
        frozen = job(*base, *overrides)
        freeze(frozen, fresh=False)
        subprocess.run([*inheritance.preparation(frozen.directory), "true"], check=True)
        return Trainer(RunFolder(frozen.directory))

    return build
