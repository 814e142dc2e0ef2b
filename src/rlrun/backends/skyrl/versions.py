"""The releases of SkyRL whose keys rlrun writes. Up to 0.3 the package was skyrl-train."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rlrun.backends.native.syntax import DotList, HydraOverrides
from rlrun.backends.native.version import NativeKeys, Version, choose
from rlrun.backends.support import differs, exact, unsupported
from rlrun.config.schema import Run

ALGORITHM, ENGINE = "trainer.algorithm", "generator.inference_engine"
CHAT_TEMPLATE = "generator.chat_template.name_or_path"


@dataclass(frozen=True, kw_only=True, eq=False)
class SkyRLVersion(Version):
    """A release of SkyRL, and the features in which its releases differ."""

    preamble: tuple[str, ...] = ()
    """Arguments for its parser, and not for SkyRL."""
    fsdp_strategy: str
    """Its name for FSDP 2."""
    sampled_logprobs: int
    """The value of `logprobs` that asks for the sampled token's, which is also the most that it takes."""
    has_inference_servers: bool
    """Whether it generates through vLLM's servers, which by default return log-probabilities; or in Ray's actors."""
    has_off_policy_correction: bool
    """Whether importance weights are set in that section, and serve any loss; or by `use_tis`, for PPO's."""
    has_step_limit: bool
    """Whether it can stop after a number of steps. Otherwise the adapter stops it."""
    averages_over_minibatch: bool
    """Whether the loss is averaged over a whole mini-batch, with any divisor; or within each micro-batch."""
    schedules_by_update: bool
    """Whether the length of its schedule counts updates, as its scheduler does."""
    passes_betas_to_megatron: bool
    takes_several_loggers: bool
    choices: Mapping[str, tuple[str, ...]]
    """The estimators, losses and reductions that it comes with, by their keys in the algorithm's section."""


_KEY_NAMES_0_3 = {
    f"{ENGINE}.num_engines": "generator.num_inference_engines",
    **{
        f"{ENGINE}.{kind}_parallel_size": f"{ENGINE}_{kind}_parallel_size"
        for kind in ("tensor", "pipeline", "data", "expert")
    },
    "trainer.remove_microbatch_padding": "trainer.use_sample_packing",
    f"{ENGINE}.": "generator.",
}
_ROPE_FOR_VLLM = rf"{ENGINE}\.engine_init_kwargs\.(rope_parameters|(hf_overrides\.)?rope_(scaling|theta))(\..+)?"
_ROPE = r"(trainer|generator(\.inference_engine|\.engine_init_kwargs)?)\.rope_(scaling|theta|parameters)(\..+)?"
_SERVING = (
    r"generator\.(inference_engine\.)?"
    r"(async_engine|enable_http_endpoint|http_endpoint_(host|port)|override_existing_update_group)"
)
_METRICS = {
    "reward": "reward/avg_raw_reward",
    "eval_reward": "eval/all/avg_score",
    "entropy": "policy/policy_entropy",
    "loss": "policy/final_loss",
    "lr": "policy/policy_lr",
}
_ESTIMATORS = ("grpo", "rloo", "reinforce++", "gae")
_LOSSES = ("regular", "dual_clip", "gspo", "cispo", "clip_cov", "kl_cov", "sapo")
_REDUCTIONS = ("token_mean", "sequence_mean", "seq_mean_token_sum_norm")

V0_4_0 = SkyRLVersion(
    framework="SkyRL",
    name="0.4.0",
    entrypoint="skyrl.train.entrypoints.main_base",
    syntax=DotList(),
    keys_folder=Path(__file__).with_name("keys"),
    moved_keys=[
        ("generator.remote_inference_engine_urls", f"{ENGINE}.external_server_urls"),
        (f"{ENGINE}.remote_urls", f"{ENGINE}.external_server_urls"),
        ("generator.model_name", f"{ENGINE}.served_model_name"),
        *((old, new) for new, old in _KEY_NAMES_0_3.items()),
        *((f"trainer.{name}", f"trainer.policy.model.lora.{name}") for name in ("target_modules", "exclude_modules")),
        ("trainer.policy.megatron_config.torch_profiler_config.", "trainer.policy.torch_profiler_config."),
    ],
    removed_keys={
        f"{_ROPE}|{_ROPE_FOR_VLLM}": (
            f"set rope_parameters, the same under {ENGINE}.engine_init_kwargs.hf_overrides and under "
            "trainer.policy.model_config_kwargs"
        ),
        _SERVING: "its engines are always asynchronous servers",
    },
    stale_keys=_ROPE_FOR_VLLM,
    evidence="trained",
    metrics={
        **_METRICS,
        "clip_fraction": "policy/loss_metrics/clip_ratio",
        "response_tokens": "generate/avg_assistant_tokens",
        "grad_norm": "policy/grad_norm",
        "logprob_gap": "policy/rollout_train_logprobs_abs_diff_mean",
    },
    fsdp_strategy="fsdp",
    sampled_logprobs=1,
    has_inference_servers=True,
    has_off_policy_correction=True,
    has_step_limit=True,
    averages_over_minibatch=True,
    schedules_by_update=True,
    passes_betas_to_megatron=True,
    takes_several_loggers=False,
    choices={
        "advantage_estimator": (*_ESTIMATORS, "maxrl"),
        "policy_loss_type": (*_LOSSES, "rollout_is", "cross_entropy", "importance_sampling", "dppo"),
        "loss_reduction": (*_REDUCTIONS, "token_mean_legacy", "prompt_mean"),
    },
)

V0_3_1 = SkyRLVersion(
    framework="SkyRL",
    name="0.3.1",
    entrypoint="skyrl_train.entrypoints.main_base",
    syntax=HydraOverrides(),
    keys_folder=V0_4_0.keys_folder,
    key_names=_KEY_NAMES_0_3,
    moved_keys=[
        *_KEY_NAMES_0_3.items(),
        *(
            (f"generator.{one}.additional_kwargs.", f"generator.{one}.")
            for one in ("sampling_params", "eval_sampling_params")
        ),
    ],
    support={
        **dict.fromkeys(
            ("algorithm.kl_beta", "algorithm.kl_estimator"), unsupported("Its KL term has no gradient", "computed")
        ),
        **dict.fromkeys(
            ("algorithm.overlong_fraction", "algorithm.overlong_penalty"),
            exact("computed", "By rlrun's adapter; one turn only"),
        ),
        "algorithm.tis_cap": exact("parsed", "PPO's loss only"),
        "algorithm.loss_aggregation": differs("parsed", "A token mean is taken in each micro-batch"),
        "algorithm.loss_divisor": differs("parsed", "Always the input + response limits"),
        "rollout.engine": exact("parsed"),
        "optim.schedule": exact("parsed", "Decays only on FSDP, with one update a rollout"),
        "optim.micro_batch_tokens": unsupported(),
        "run.steps": exact("computed", "By rlrun's adapter"),
    },
    evidence="parsed",
    metrics={
        **_METRICS,
        "clip_fraction": "policy/ppo_clip_ratio",
        "response_tokens": "generate/avg_num_tokens",
        "grad_norm": "policy/raw_grad_norm",
    },
    # Hydra would write its own files where the run starts, and fail on a `${` in that folder's name.
    preamble=("hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=stdout"),
    fsdp_strategy="fsdp2",
    sampled_logprobs=0,
    has_inference_servers=False,
    has_off_policy_correction=False,
    has_step_limit=False,
    averages_over_minibatch=False,
    schedules_by_update=False,
    passes_betas_to_megatron=False,
    takes_several_loggers=True,
    choices={"advantage_estimator": _ESTIMATORS, "policy_loss_type": _LOSSES, "loss_reduction": _REDUCTIONS},
)

VERSIONS = (V0_4_0, V0_3_1)


def version_of(run: Run) -> SkyRLVersion:
    return choose(VERSIONS, run.backend.version)


def native_keys(run: Run) -> NativeKeys:
    return NativeKeys(run, version_of(run))
