"""Puts arguments before SkyRL's own code, on a CPU and without Ray. It runs in the environment of skyrl.mk.

skyrl_oracle.py VERSION         answers each line of JSON, `{"args": [...], "batch": optional}`, with one line;
                                `{"loop": {...}}` runs a frozen run with skyrl_loop.py, and `save` and `export` go
                                to skyrl_checkpoint.py
"""

import dataclasses
import json
import os
import sys
import traceback
import typing
from pathlib import Path
from types import SimpleNamespace, UnionType
from unittest import mock

import skyrl_checkpoint
import skyrl_gpus
import skyrl_loop
import torch

sys.path += [str(Path(__file__).parents[2] / f"src/rlrun/backends/{name}/adapter") for name in ("skyrl", "native")]
import rlrun_skyrl_inspector as inspector

# The inspector is the product's. The adapter beside it must come from a run's folder, as it does on a node.
del sys.path[-2:]

LEGACY = Path(sys.prefix).with_name("legacy")
RELEASES = Path(sys.prefix).parents[1] / "skyrl-releases"


def flatten(tree, prefix=""):
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def declared(section, defaults, prefix=""):
    """List a dataclass's keys with their types and defaults. `defaults` is None for a section that is unset."""
    hints = typing.get_type_hints(section)
    for field in dataclasses.fields(section):
        key, default, hint = prefix + field.name, getattr(defaults, field.name, None), hints[field.name]
        is_union = typing.get_origin(hint) in (typing.Union, UnionType)
        options = [one for one in (typing.get_args(hint) if is_union else [hint]) if one is not type(None)]
        if inner := next(filter(dataclasses.is_dataclass, options), None):
            yield from declared(inner, default, f"{key}.")
        elif any((typing.get_origin(one) or one) is dict for one in options):
            yield f"{key}.*", ["any", None]
        else:
            yield key, ["|".join(map(kind, options)), None if "/" in str(default) or default == [] else default]


def kind(hint):
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if list in (hint, origin):
        return f"list[{kind(inner[0]) if inner else 'any'}]"
    if origin is typing.Literal:
        return kind(type(inner[0]))
    return hint.__name__ if hint in (bool, int, float, str) else "any"


class Current(inspector.DataclassParser):
    def keys(self):
        config = self.parse([])
        return dict(declared(type(config), config))

    def values(self, config):
        return dict(flatten(dataclasses.asdict(config)))

    def compute(self, config, batch):
        """One update on one GPU: the trainer's and the FSDP worker's own methods, around a model that is a table."""
        from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
        from skyrl.backends.skyrl_train.utils import ppo_utils
        from skyrl.backends.skyrl_train.workers.worker import PolicyWorkerBase
        from skyrl.backends.skyrl_train.workers.worker_utils import BatchIterator
        from skyrl.train.trainer import RayPPOTrainer

        def padded(rows):
            return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, padding_side="left")

        algorithm, samples = config.trainer.algorithm, len(batch["scores"])
        mask = padded([[1.0] * len(row) for row in batch["old"]])
        log_probs, entropies = padded(batch["log_probs"]).requires_grad_(), padded(batch["entropies"])
        rewards = torch.zeros_like(mask)
        rewards[:, -1] = torch.tensor(batch["scores"])
        data = TrainingInputBatch(
            {
                "sequences": torch.arange(samples)[:, None],
                **dict.fromkeys(("attention_mask", "loss_mask", "response_mask"), mask),
                "rewards": rewards,
                "values": None,
                "action_log_probs": padded(batch["old"]),
                "base_action_log_probs": padded(batch["reference"]),
                "rollout_logprobs": padded(batch["sampled"]),
            }
        )
        groups = [sample // config.generator.n_samples_per_prompt for sample in range(samples)]
        data.metadata = {"uids": groups, "response_length": mask.shape[1], "avg_response_length": 0}

        controller = ppo_utils.get_kl_controller(algorithm)
        trainer = SimpleNamespace(cfg=config, all_metrics={}, reward_kl_controller=controller)
        if algorithm.use_kl_in_reward:
            data = RayPPOTrainer.apply_reward_kl_penalty(trainer, data)
        data = RayPPOTrainer.compute_advantages_and_returns(trainer, data)
        advantages = data["advantages"][range(samples), mask.argmax(1)].tolist()
        data = RayPPOTrainer._normalize_advantages(trainer, data, [(0, samples)])

        def model(sequences, *_, **__):
            rows = sequences[:, 0]
            return log_probs[rows], {"entropy": torch.nn.functional.pad(entropies[rows], (0, 1))}

        losses = []
        worker = SimpleNamespace(
            cfg=config.trainer,
            model=mock.Mock(side_effect=model),
            policy_loss_fn=ppo_utils.PolicyLossRegistry.get(algorithm.policy_loss_type),
            mesh_rank=SimpleNamespace(dp_size=1),
            strategy=SimpleNamespace(backward=lambda loss, *_: losses.append(loss)),
            optimizer=None,
            scheduler=SimpleNamespace(get_last_lr=lambda: [0.0]),
        )
        with mock.patch("torch.cuda.current_device", return_value="cpu"):
            for micro in data.chunk(config.trainer.micro_train_batch_size_per_gpu):
                experience = BatchIterator.batch_to_experience(micro)
                PolicyWorkerBase._forward_backward_micro(worker, experience, len(micro) / samples)
        loss = sum(losses)
        loss.backward()
        return {"advantages": advantages, "loss": loss.item(), "gradients": log_probs.grad[mask.bool()].tolist()}


class Legacy(inspector.HydraParser):
    def __init__(self):
        super().__init__("skyrl_train")
        sys.path.insert(0, str(LEGACY))

    def values(self, config):
        from omegaconf import OmegaConf

        return dict(flatten(OmegaConf.to_container(config, resolve=True)))

    def compute(self, config, batch):
        """Only whether the KL term could move the policy."""
        from skyrl_train.utils.ppo_utils import compute_approx_kl

        log_probs = torch.tensor(batch["log_probs"][0], requires_grad=True)
        return {"kl_has_gradient": compute_approx_kl(log_probs, torch.tensor(batch["reference"][0])).requires_grad}


def answer(skyrl, request):
    if request.get("keys"):
        return {"keys": skyrl.keys()}
    if "tokenizer" in request:
        skyrl_gpus.make_tokenizer(request["tokenizer"])
        return {}
    if "save" in request:
        return {"logits": skyrl_checkpoint.save(**request["save"])}
    if "export" in request:
        return {"logits": skyrl_checkpoint.export(**request["export"])}
    if "loop" in request:
        return {"status": skyrl_loop.run(isinstance(skyrl, Legacy), **request["loop"])}
    try:
        config = skyrl.parse(request["args"])
        skyrl.validate(config)
    except ImportError:
        raise  # A broken rig is no verdict on the arguments.
    except Exception:
        return {"refusal": traceback.format_exc(limit=-1)}
    return skyrl.compute(config, request["batch"]) if "batch" in request else {"config": skyrl.values(config)}


def main(version):
    # SkyRL prints and logs to standard output.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    torch.set_num_threads(1)
    if (RELEASES / version).is_dir():
        sys.path.insert(0, str(RELEASES / version))
    if version == "0.2.0":  # It needs the older Ray.
        sys.path.insert(0, str(LEGACY))
    skyrl = Legacy() if version == "0.3.1" else Current()
    for line in sys.stdin:
        print(json.dumps(answer(skyrl, json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
