"""Stand-ins for the parts of SkyRL that need a GPU: the inference engine, and the workers that hold the weights.

Its entry point, data set class, generator, envs, advantages, driver loop, checkpoints and logger stay its own.
What the stand-ins are given goes to SEEN_FILE, beside the run's checkpoints.
"""

import functools
import importlib
import json
import os
import signal
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

SEEN_FILE = "seen.jsonl"
STATUS = {"final_loss": -0.123456789, "policy_entropy": 1 / 3, "policy_kl": 1.25e-7}
CLIPPED, GRAD_NORM = 1 / 7, 2 / 3


def note(config, **what):
    with Path(config.trainer.ckpt_path).with_name(SEEN_FILE).open("a") as file:
        file.write(json.dumps(what) + "\n")


def make_tokenizer(folder):
    """A token for each byte, so that a response's length is that of its text, plus the end token."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    tokenizer.save_pretrained(folder)


class Engine:
    """Its nth answer to a prompt is that prompt's last word, 1 + n % 4 times over."""

    def __init__(self, config, tokenizer):
        self._config, self._tokenizer, self._asked = config, tokenizer, {}

    async def generate(self, request, model=None):
        limit = self._config.generator.sampling_params.max_generate_length
        prompts = [self._tokenizer.decode(ids, skip_special_tokens=True) for ids in request["prompt_token_ids"]]
        tokens = [[*self._tokenizer.encode(self._answer(text)), self._tokenizer.eos_token_id] for text in prompts]
        is_asked = request["sampling_params"].get("logprobs") is not None
        return {
            "responses": [self._tokenizer.decode(ids[:limit], skip_special_tokens=True) for ids in tokens],
            "response_ids": [ids[:limit] for ids in tokens],
            "stop_reasons": ["length" if len(ids) > limit else "stop" for ids in tokens],
            "response_logprobs": [[-1.0] * len(ids[:limit]) for ids in tokens] if is_asked else None,
        }

    def _answer(self, prompt):
        turn = self._asked[prompt] = self._asked.get(prompt, -1) + 1
        return " ".join([prompt.split()[-1]] * (1 + turn % 4))

    async def _nothing(self, *_, **__):
        pass

    sleep = wake_up = finish_session = _nothing


def _watch(trainer):
    """Note the samples that are trained on, as they are just before their advantages are computed."""
    advantages, save = trainer.compute_advantages_and_returns, trainer.save_checkpoints

    def note_samples(data):
        width, decode = data.metadata["response_length"], trainer.tokenizer.decode
        rows = zip(data["sequences"], data["response_mask"].bool(), data["rewards"], strict=True)
        samples = [
            [decode(tokens[-width:][mask], skip_special_tokens=True), reward.sum().item()]
            for tokens, mask, reward in rows
        ]
        note(trainer.cfg, step=trainer.global_step, samples=samples)
        return advantages(data)

    def save_and_perhaps_die():
        folder = save()
        if os.environ.get("SKYRL_RIG_DIE_AFTER_SAVING") == str(trainer.global_step):
            os.kill(os.getpid(), signal.SIGKILL)
        return folder

    trainer.compute_advantages_and_returns, trainer.save_checkpoints = note_samples, save_and_perhaps_die
    trainer._cleanup_old_checkpoints = lambda: None  # It needs the workers' nodes.


def _status(trainer):
    return {**STATUS, "policy_lr": trainer.cfg.trainer.policy.optimizer_config.lr}


def _build_current(trainer, *_):
    def forward(_, data, **__):
        return SimpleNamespace(loss_fn_outputs=[{"logprobs": [-1.0] * data.metadata["response_length"]}] * len(data))

    status = SimpleNamespace(metrics={**_status(trainer), "loss_metrics/clip_ratio": CLIPPED})
    trainer.dispatch = mock.Mock(
        get_lcm_dp_size=lambda: 1,
        save_weights_for_sampler=mock.AsyncMock(),
        get_timing_metrics=dict,
        stage_data=lambda _, data, bounds: [data[start:end] for start, end in bounds],
        forward=forward,
        forward_from_staged=forward,
        forward_backward_from_staged=lambda *_: status,
        optim_step=lambda _: GRAD_NORM,
    )
    trainer.ref_model = mock.Mock() if trainer.cfg.trainer.algorithm.use_kl_loss else None
    trainer.init_weight_sync_state = lambda: None
    _watch(trainer)


def _build_legacy(trainer, *_):
    def call(_, method, *__, **___):
        status = {**_status(trainer), "ppo_clip_ratio": CLIPPED, "raw_grad_norm": GRAD_NORM}
        return [SimpleNamespace(metadata={"train_status": status})]

    def forward(data):
        data["values"] = None
        return data

    workers = [SimpleNamespace(rank=SimpleNamespace(dp_size=1))]
    trainer.policy_model = mock.Mock(async_run_ray_method=call, actor_infos=workers)
    trainer.fwd_logprobs_values_reward, trainer.init_weight_sync_state = forward, lambda: None
    _watch(trainer)


def _filter_in_process(dataset_class):
    """SkyRL starts eight interpreters to measure the prompts, and eight more for each data loader."""
    construct = dataset_class.__init__
    dataset_class.__init__ = lambda *args, **kwargs: construct(*args, **kwargs | {"num_workers": 0})


def _stub(name, **contents):
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(contents)


@functools.cache
def install_current():
    workers = dict.fromkeys(("PolicyWorker", "CriticWorker", "RefWorker"))
    _stub("skyrl.backends.skyrl_train.workers.fsdp.fsdp_worker", **workers)
    _stub(
        "skyrl.backends.skyrl_train.inference_servers.setup",
        build_new_inference_client=lambda config, tokenizer, **_: (Engine(config, tokenizer), mock.MagicMock()),
    )
    importlib.import_module("skyrl.train.trainer").RayPPOTrainer.build_models = _build_current
    _filter_in_process(importlib.import_module("skyrl.train.dataset").PromptDataset)


class LegacyEngine(Engine):
    def __init__(self, _, tokenizer, config):
        super().__init__(config, tokenizer)


def install_legacy():
    import transformers

    # skyrl-train was written for transformers 4, where this gave a list.
    base = transformers.PreTrainedTokenizerBase
    base.apply_chat_template = functools.partialmethod(base.apply_chat_template, return_dict=False)
    workers = dict.fromkeys(("PolicyWorker", "CriticWorker", "RefWorker"))
    _stub("skyrl_train.workers.fsdp.fsdp_worker", **workers)
    _stub(
        "skyrl_train.inference_engines.ray_wrapped_inference_engine", create_ray_wrapped_inference_engines=mock.Mock()
    )
    _stub("skyrl_train.inference_engines.inference_engine_client", InferenceEngineClient=LegacyEngine)
    _stub("skyrl_train.inference_engines.inference_engine_client_http_endpoint", ErrorResponse=None, ErrorInfo=None)
    importlib.import_module("skyrl_train.trainer").RayPPOTrainer.build_models = _build_legacy
    _filter_in_process(importlib.import_module("skyrl_train.dataset").PromptDataset)
    loaders = importlib.import_module("skyrl_train.utils.trainer_utils")
    loader = loaders.StatefulDataLoader
    in_process = {"num_workers": 0, "multiprocessing_context": None}
    loaders.StatefulDataLoader = lambda *args, **kwargs: loader(*args, **kwargs | in_process)
