"""Saves a tied model with SkyRL's FSDP strategy alone, and resumes it under the adapter. It needs skyrl_cpu."""

import json

import rlrun_skyrl_worker
import torch
from skyrl.backends.skyrl_train.distributed.fsdp_strategy import FSDPStrategy
from skyrl.train.config import FSDPConfig, ModelConfig, OptimizerConfig, SkyRLLoraConfig
from skyrl_checkpoint import tiny_model


def prepared(lora):
    model_config = ModelConfig(lora=SkyRLLoraConfig(rank=int(lora)))
    strategy = FSDPStrategy(FSDPConfig(), OptimizerConfig(), model_config, num_training_steps=1)
    strategy.setup_distributed()
    return strategy, *strategy.prepare((tiny_model(lora), None, None))


def resumed(lora):
    strategy, model, optimizer, scheduler = prepared(lora)
    try:
        strategy.load_checkpoint(model, f"saved-{lora}", optimizer, scheduler)
    except RuntimeError as problem:
        return str(problem)
    return "resumed"


torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
for has_lora in (False, True):
    strategy, model, optimizer, scheduler = prepared(has_lora)
    strategy.save_checkpoint(model, f"saved-{has_lora}", 0, optimizer, scheduler)
rlrun_skyrl_worker.keep_embeddings_tied()
print(json.dumps({"all weights": resumed(False), "lora": resumed(True)}))
