"""The peer of step.py: TRL, with or without vLLM, whose samples have the lengths of a script."""

import copy
import time

import torch
from step_env import Doubter
from trl_peer import Peer

from rlrun.runtime.chat import Chat, Tokenizer

SHORT_PROMPT = [{"role": "system", "content": "Hello"}]


class ScriptedPeer(Peer):
    """Counts in `figures` a step's tokens, and its seconds of sampling, which include sending the weights to vLLM."""

    def __init__(self, run_dir, vllm=False, **settings):
        # Correcting for vLLM's log-probabilities would take another forward pass, and rlrun does not do it.
        options = {"use_vllm": True, "vllm_mode": "colocate", "vllm_importance_sampling_correction": False}
        super().__init__(run_dir, **settings, **(options | {"vllm_max_model_length": 1024} if vllm else {}))
        trainer = self.trainer
        self.chat = Chat(Tokenizer.of(trainer.processing_class, {}))
        self.end = trainer.processing_class.eos_token_id
        if self.run.env.agents:
            trainer.rollout_func = self.play
        if vllm:
            trainer.vllm_generation.sync_weights = self.sync_weights
        engine = trainer.vllm_generation.llm if vllm else trainer.model
        self._generate, engine.generate = engine.generate, self.with_vllm if vllm else self.with_transformers
        self._take_turn, trainer._generate_single_turn = trainer._generate_single_turn, self.take_turn
        self._roll_out, trainer._generate = trainer._generate, self.roll_out

    def follow(self, lengths, warm_up=False):
        self.turns, self.is_warm_up = lengths[:1] if warm_up else lengths, warm_up
        self.figures = {"sampling": 0}

    def roll_out(self, prompts):
        result = self._roll_out([SHORT_PROMPT] * len(prompts) if self.is_warm_up else prompts)
        prompt_ids, completion_ids, masks, *_ = result
        self.figures["trained"] = sum(map(sum, masks)) if masks else sum(map(len, completion_ids))
        self.figures["tokens"] = sum(map(len, prompt_ids + completion_ids))
        return result

    def take_turn(self, *arguments):
        self.lengths, start = self.turns.pop(0), time.process_time()
        responses, *rest = self._take_turn(*arguments)
        self.figures["sampling"] += time.process_time() - start
        return [[*response[:-1], self.end] for response in responses], *rest

    def with_transformers(self, **inputs):
        last = inputs["input_ids"].shape[1] + torch.tensor(self.lengths) - 1

        def end_on_time(tokens, logits):
            logits[:, self.trainer.eos_token_ids] = -torch.inf
            logits[last == tokens.shape[1], self.end] = 1e4
            return logits

        return self._generate(**inputs, logits_processor=[end_on_time])

    def with_vllm(self, prompts, sampling_params, **options):
        each = [copy.deepcopy(sampling_params) for _ in prompts]
        for own, length in zip(each, self.lengths, strict=True):
            own.max_tokens, own.ignore_eos, own.stop_token_ids = length, True, []
        return self._generate(prompts, sampling_params=each, **options)

    def sync_weights(self):
        """Use vLLM's own reload. TRL's fails on a CPU, where vLLM keeps only repacked weights."""
        generation = self.trainer.vllm_generation
        generation.llm.collective_rpc("reload_weights", args=(generation._iter_named_params(),))
        # The reload leaves the packed copy of a tied head as it was.
        (head,) = generation.llm.apply_model(lambda model: model.lm_head)
        head.quant_method.process_weights_after_loading(head)
        generation.llm.reset_prefix_cache()

    def play(self, prompts, trainer):
        """Play episodes as TRL's tool loop does, which needs a model that calls tools: one generation for each turn."""
        prompts, envs = [self.chat.prompt(prompt) for prompt in prompts], [Doubter() for _ in prompts]
        completions, masks, scores = [[] for _ in envs], [[] for _ in envs], [0] * len(envs)
        for env in envs:
            env.reset()
        while self.turns:
            so_far = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
            turns, *_ = trainer._generate_single_turn(so_far, None, {}, 1)
            for at, (env, turn) in enumerate(zip(envs, turns, strict=True)):
                text, reward, done = env.step(self.chat.text(turn))
                observation = [] if done else self.chat.between(turn, [{"role": "user", "content": text}])
                completions[at] += turn + observation
                masks[at] += [1] * len(turn) + [0] * len(observation)
                scores[at] += reward
        played = {"prompt_ids": prompts, "completion_ids": completions, "env_mask": masks, "scores": scores}
        return played | {"logprobs": None}

    def reward(self, scores=None, **columns):
        return scores or super().reward(**columns)
