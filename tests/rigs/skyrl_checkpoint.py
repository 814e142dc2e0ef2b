"""Saves a tiny model's checkpoint with SkyRL's own FSDP strategy, on CPU ranks that meet over a file."""

import functools
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import skyrl_loop
import torch
import transformers

PROMPT = [[5, 9, 2, 60, 7]]


def tiny_model(lora, apart=False):
    import peft

    torch.manual_seed(0)
    # No size of the vocabulary's or the adapters' divides by two ranks, and the rank of 1 leaves a shard empty.
    shape = {"hidden_size": 8, "intermediate_size": 11, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(
        vocab_size=257, num_hidden_layers=1, head_dim=4, tie_word_embeddings=True, **shape
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    if apart:  # Under a config that still calls them tied.
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    adapters = peft.LoraConfig(
        task_type=peft.TaskType.CAUSAL_LM, r=1, lora_alpha=3, target_modules="all-linear", init_lora_weights=False
    )
    return peft.get_peft_model(model, adapters) if lora else model


def _logits(model):
    return model.eval()(torch.tensor(PROMPT)).logits[0, -1].tolist()


def _save_as_rank(rank, folder, tokenizer, lora, mesh, apart):
    from skyrl.backends.skyrl_train.distributed import fsdp_strategy, fsdp_utils
    from skyrl.train.config import FSDPConfig, ModelConfig, SkyRLLoraConfig

    ranks = mesh[0] * mesh[1]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}.meeting", rank=rank, world_size=ranks)
    on_cpu = lambda _, **options: torch.distributed.init_device_mesh("cpu", **options)  # noqa: E731
    with mock.patch.object(fsdp_utils, "init_device_mesh", on_cpu), mock.patch("torch.cuda.synchronize"):
        model, config = tiny_model(lora, apart), FSDPConfig()
        fsdp_utils.apply_fsdp2(model, {"mesh": fsdp_utils.create_device_mesh(ranks, mesh[1])}, config)
        strategy = fsdp_strategy.FSDPStrategy(config, model_config=ModelConfig(lora=SkyRLLoraConfig(rank=int(lora))))
        strategy.world_size = ranks
        strategy.save_checkpoint(model, folder, rank, tokenizer=transformers.AutoTokenizer.from_pretrained(tokenizer))


def save(folder, tokenizer, lora, mesh, apart):
    """`mesh` is copies x shards. Gives the logits of the model that was saved, or None."""
    wrapper = "skyrl.backends.skyrl_train.workers.model_wrapper"  # It imports flash_attn.
    sys.modules.setdefault(wrapper, mock.Mock(HFModelWrapper=type("HFModelWrapper", (), {})))
    import skyrl.backends.skyrl_train.distributed.fsdp_strategy  # noqa: F401 - once, for all ranks

    logits = _logits(tiny_model(lora, apart))
    work = functools.partial(_save_as_rank, folder=folder, tokenizer=tokenizer, lora=lora, mesh=mesh, apart=apart)
    ranks = [skyrl_loop.fork(functools.partial(work, rank)) for rank in range(mesh[0] * mesh[1])]
    return None if any([*map(skyrl_loop.wait, ranks)]) else logits


def export(script, args):
    """Runs a converter in a process with no process group, and gives the logits of what it wrote, or None."""

    def convert():
        sys.argv = [script, *args]
        runpy.run_path(script, run_name="__main__")

    if skyrl_loop.wait(skyrl_loop.fork(convert)):
        return None
    target = Path(args[1])
    if (target / "adapter_config.json").exists():
        import peft

        return _logits(peft.PeftModel.from_pretrained(tiny_model(lora=False), target))
    return _logits(transformers.AutoModelForCausalLM.from_pretrained(target))
