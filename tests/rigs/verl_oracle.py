"""Asks the real verl 0.9.1 about rlrun's arguments: one JSON line in, one out. It needs no GPU and starts no Ray.

A question has `args`, and perhaps a `batch` of tests/parity.py. The answer has `refused`, or else `resolved`, the
flat config, and for a batch the `advantages`, `loss` and `gradients` of verl's own functions.
Or it has `inspect`, a function of rlrun's inspector and its argument, and gets that function's `answer`.
Or it has `fields`, a dataclass's dotted name, and gets the names of its fields as its `answer`.
"""

import asyncio
import contextlib
import dataclasses
import json
import sys
import traceback
from types import SimpleNamespace

import numpy as np
import rlrun_verl_inspector as inspector
import torch
from hydra.utils import get_class
from tensordict import TensorDict
from verl import DataProto
from verl.experimental.reward_loop.reward_manager import get_reward_manager_cls
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.ray_trainer import apply_kl_penalty, compute_advantage
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.tensordict_utils import assign_non_tensor
from verl.workers.utils.losses import ppo_loss
from verl_config import composed_quickly, resolved

# validate_config imports vLLM for its greatest LoRA rank. rlrun has a rule of its own for that.
sys.modules["verl.workers.rollout.vllm_rollout.utils"] = SimpleNamespace(get_vllm_max_lora_rank=int)


def padded(rows):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


async def rewards(config, scores, mask):
    """Each score, as the configured reward manager passes it on."""
    manager = get_reward_manager_cls(config.reward.reward_manager.name)(
        config, SimpleNamespace(decode=lambda *_, **__: ""), lambda ground_truth, **_: ground_truth
    )
    columns = {"data_source": [""] * len(scores), "reward_model": [{"ground_truth": score} for score in scores]}
    samples = DataProto.from_dict({"responses": mask, "attention_mask": mask}, columns)
    return [float((await manager.run_single(samples[i : i + 1]))["reward_score"]) for i in range(len(scores))]


def with_advantages(config, batch):
    """The steps of the V1 trainer's `_compute_advantage`, which itself needs a running queue."""
    algorithm, size = config.algorithm, config.actor_rollout_ref.rollout.n
    mask = padded([[1] * len(row) for row in batch["old"]])
    scores = torch.zeros(mask.shape)
    scores[range(len(mask)), mask.sum(1) - 1] = torch.tensor(asyncio.run(rewards(config, batch["scores"], mask)))
    tensors = {"response_mask": mask, "token_level_scores": scores, "token_level_rewards": scores}
    tensors |= {"old_log_probs": padded(batch["old"]), "rollout_log_probs": padded(batch["sampled"])}
    if need_reference_policy(config):
        tensors["ref_log_prob"] = padded(batch["reference"])
    data = DataProto.from_dict(tensors, {"uid": np.arange(len(mask)) // size})
    if algorithm.use_kl_in_reward:
        data, _ = apply_kl_penalty(data, core_algos.get_kl_controller(algorithm.kl_ctrl), algorithm.kl_penalty)
    if config.actor_rollout_ref.rollout.calculate_log_probs:
        data, _ = compute_rollout_correction_and_add_to_batch(data, algorithm.rollout_correction)
    normalize = algorithm.norm_adv_by_std_in_grpo
    return compute_advantage(
        data, algorithm.adv_estimator, algorithm.gamma, norm_adv_by_std_in_grpo=normalize, config=algorithm
    ).batch


def computed(config, batch):
    """The mini-batch goes through verl's loss in two unequal micro-batches, which must not change the result."""
    data, actor = with_advantages(config, batch), omega_conf_to_dataclass(config.actor_rollout_ref.actor)
    log_probs = [torch.tensor(row, requires_grad=True) for row in batch["log_probs"]]
    entropies = [torch.tensor(row) for row in batch["entropies"]]
    totals = {"dp_size": 1, "batch_num_tokens": sum(map(len, log_probs)), "global_batch_size": len(log_probs)}
    loss = 0
    for part in (slice(None, 2), slice(2, None)):
        mask = data["response_mask"][part]
        prompts = torch.ones(len(mask), 1, dtype=torch.long)
        inputs = {"prompts": prompts, "responses": mask, "attention_mask": torch.cat([prompts, mask], dim=1)}
        micro = TensorDict({**data[part], **inputs}, batch_size=len(mask))
        assign_non_tensor(micro, **totals)
        # A model's output is packed, and has a last position that predicts nothing.
        output = {
            name: torch.cat([torch.nn.functional.pad(row, (0, 1)) for row in rows[part]])
            for name, rows in (("log_probs", log_probs), ("entropy", entropies))
        }
        loss = loss + ppo_loss(actor, output, micro)[0]
    loss.backward()
    gradients = torch.cat([row.grad for row in log_probs])
    return {"advantages": data["advantages"][:, 0].tolist(), "loss": loss.item(), "gradients": gradients.tolist()}


def answer(args=(), batch=None, inspect=None, fields=None):
    try:
        if fields:
            return {"answer": [one.name for one in dataclasses.fields(get_class(fields)) if one.name[0] != "_"]}
        if inspect:
            return {"answer": getattr(inspector, inspect[0])(inspect[1])}
        config = composed_quickly("0.9.1", args)
        inspector.validate(config)
        assert need_critic(config) == (config.algorithm.adv_estimator == "gae")
        return {"resolved": resolved(config), **(computed(config, batch) if batch else {})}
    except Exception:
        return {"refused": traceback.format_exc()}


for line in sys.stdin:
    with contextlib.redirect_stdout(sys.stderr):
        verdict = answer(**json.loads(line))
    print(json.dumps(verdict), flush=True)
