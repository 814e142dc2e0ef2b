"""A stand-in for vLLM: a Ray actor for each replica, which samples with transformers and takes verl's new weights."""

import os

import ray
import torch
from sampling import sample
from transformers import AutoModelForCausalLM
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput


class Server:
    def __init__(self, path, limit, seed):
        self.model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).eval()
        self.limit, self.step, self.rng = limit, 0, torch.Generator().manual_seed(seed)

    def load(self, weights, step):
        self.model.load_state_dict(weights)
        self.step = step

    def generate(self, request_id, prompt_ids, sampling_params, **_):
        limit = sampling_params.get("max_tokens", self.limit)
        tokens, log_probs = sample(self.model, prompt_ids, limit, sampling_params, self.rng)
        return TokenOutput(
            token_ids=tokens,
            log_probs=log_probs if sampling_params.get("logprobs") else None,
            stop_reason="completed",
            extra_fields={"global_steps": self.step},
        )

    def sleep(self):
        pass

    def wake_up(self):
        pass


class Replica(RolloutReplica):
    async def launch_servers(self):
        self._server_address = f"sampler_{self.replica_rank}"
        server = ray.remote(Server).options(name=self._server_address, num_cpus=0)
        seed = self.config.seed + self.replica_rank
        self._server_handle = server.remote(self.model_config.path, self.config.response_length, seed)
        self.servers = [self._server_handle]


class Adapter(BaseRollout):
    async def resume(self, tags):
        pass

    async def release(self):
        pass

    async def update_weights(self, weights, global_steps=None, **_):
        state = {name: weight.detach().float().clone() for name, weight in weights}
        replica, rank_in_replica = divmod(int(os.environ["RANK"]), self.config.tensor_model_parallel_size)
        if rank_in_replica == 0:
            await ray.get_actor(f"sampler_{replica}").load.remote(state, global_steps)
