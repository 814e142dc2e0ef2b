"""Stands in for train_rl.py beside megatron_rl.py: it asks the agent and reports in the order of Megatron's loop.

The "model" answers 7 to everything, in 2, 6, 7 and 12 tokens by turns. It starts after FROM_UPDATE, and leaves what
it saw in seen.json.
"""

import argparse
import itertools
import json
import os
import random
import sys
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import torch
from megatron.rl import rl_utils
from torch.utils.tensorboard import SummaryWriter

parser = argparse.ArgumentParser(allow_abbrev=False)
for name in ("train-iters", "eval-interval", "grpo-prompts-per-step", "grpo-group-size", "global-batch-size", "seed"):
    parser.add_argument(f"--{name}", type=int)
parser.add_argument("--langrl-env-config")
parser.add_argument("--tensorboard-dir")
parser.add_argument("--skip-train", action="store_true")
args, _ = parser.parse_known_args(namespace=rl_utils.get_args())
random.seed(args.seed)
seen = {"argv": sys.argv, "path": sys.path[0], "name": __name__, "asked": [], "rewards": []}
lengths = itertools.cycle([2, 6, 7, 12])
client = rl_utils.AsyncOpenAI(lambda **asked: seen["asked"].append(asked))
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())


class Engine:
    async def base_generate(self, request):
        prompt = [message.model_dump() for message in request.prompt]
        client.chat.completions.create(prompt=prompt, **request.generation_args.model_dump())
        answer = rl_utils.LLMChatMessage(role="assistant", content="7")
        return SimpleNamespace(
            response=answer, token_ids=[0] * (5 + next(lengths)), prompt_length=5, finish_reason="stop"
        )


request = rl_utils.Request(
    inference_interface=Engine(),
    generation_args={"temperature": 1.0, "top_p": 0.0},
    num_groups=args.grpo_prompts_per_step,
    rollouts_per_group=args.grpo_group_size,
    num_prompts=2,
)
writer = SummaryWriter(log_dir=args.tensorboard_dir, max_queue=1000)
updates = args.grpo_prompts_per_step * args.grpo_group_size // args.global_batch_size
for done in range(int(os.environ.get("FROM_UPDATE", 0)), 0 if args.skip_train else args.train_iters):
    args.curr_iteration = done
    if done % updates == 0:
        groups, _ = rl_utils.get_environment_rollouts(rl_utils.get_agent(args.langrl_env_config), request)
        seen["rewards"].append([[rollout.reward for rollout in group] for group in groups])
        trainers, samplers = torch.tensor([[-1.0, -2.0, -9.0], [-1.25, -1.25, 0.0]])
        rl_utils.prepare_data_for_update(trainers, samplers, torch.tensor([True, True, False]))
    writer.add_scalar("mean_reward", fmean(map(fmean, seen["rewards"][-1])), done)
    update = done + 1
    writer.add_scalar("learning-rate", 1e-6, update)
    losses = {"lm loss": -update, "rl/kl_term": 0.25, "rl/truncated_from_above": 0.125, "rl/truncated_from_below": 0.5}
    for name, value in losses.items():
        writer.add_scalar(name, torch.tensor([value], dtype=torch.float32), update)
        writer.add_scalar(f"{name} vs samples", torch.tensor([value]), update * args.global_batch_size)
    writer.add_scalar("grad-norm", float("nan") if update == 1 else 3.0, update)
    if update % args.eval_interval == 0:
        rl_utils.evaluate_and_print_results_rl(args, request, writer, update, write_to_tensorboard=True)
if args.skip_train:
    rl_utils.evaluate_and_print_results_rl(args, request, writer, 0, write_to_tensorboard=False)
writer.flush()
Path("seen.json").write_text(json.dumps(seen))
