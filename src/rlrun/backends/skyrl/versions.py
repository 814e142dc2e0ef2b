"""The releases of SkyRL, and the user's own: what follows from each one's key table.

Up to 0.3.1 the package was skyrl-train. Its successor, skyrl, started again at 0.1.0.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from rlrun.backends.native.syntax import DotList, HydraOverrides
from rlrun.backends.native.table import KeyTable
from rlrun.backends.native.version import Implied, NativeKeys, Version, choose, numbers
from rlrun.backends.support import Support, differs, exact, unsupported
from rlrun.config.installed import Installed
from rlrun.config.schema import Run

ALGORITHM, ENGINE = "trainer.algorithm", "generator.inference_engine"
OPTIMIZER = "trainer.policy.optimizer_config"
MEGATRON_OPTIMIZER = "trainer.policy.megatron_config.optimizer_config_kwargs"
CHAT_TEMPLATE = "generator.chat_template.name_or_path"
PACKAGES = ("skyrl.train", "skyrl_train")
MEGATRON_ADAM = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_eps": 1e-8}
_KEYS_FOLDER = Path(__file__).with_name("keys")
_TRAINED, _LAST_SKYRL_TRAIN = "0.4.0", "0.3.1"


@dataclass(frozen=True, kw_only=True, eq=False)
class SkyRLVersion(Version):
    """A tree of SkyRL. `has` tells of its keys, and of these features, which `rlrun_skyrl_keys.py` finds in its code:

    `@hydra`: its config is Hydra's, and not a tree of dataclasses.
    `@flat.KEY`: that key's default in the YAML config on which it falls back, if given a key of skyrl-train's.
    `@merges_yaml`: it always starts from that config.
    `@fsdp1`: `fsdp` names FSDP 1, and `fsdp2` the FSDP 2 that rlrun uses.
    `@counts_logprobs_from_one`: `logprobs=1`, and not 0, asks for the sampled token's.
    `@minibatch_loss`: the loss is averaged over a whole mini-batch, and not within each micro-batch.
    `@schedules_by_update`: the length of its schedule counts updates, as its scheduler does.
    `@betas_for_megatron`, `@several_loggers`, `@sglang`: it passes on `adam_betas`, and takes a list and that engine.
    `@kl_without_gradient`: its KL term cannot move the policy.
    `@unties_embeddings`: FSDP unties a tied embedding and head, in code that rlrun's adapter can mend.
    `@trainer_hooks`: its trainer has the parts that rlrun's adapter extends.
    `@logs_NAME`: it has that metric.
    """

    package: str

    @property
    def subject(self) -> str:
        """Its name at the start of a sentence."""
        title = self.table().title
        return title[0].upper() + title[1:]

    def has(self, name: str) -> bool:
        return self.table().has(self.key_name(name))

    def fitted(self, installed: Installed) -> SkyRLVersion:
        return _described(replace(self, installed=installed))

    def newer_name(self, name: str) -> str | None:
        """Return the name that an install's parser gives to one of skyrl-train's keys."""
        if not self.installed or self.has("@hydra") or self.table().has(name):
            return None
        if not (name == OLD_PACKING or (name.startswith("generator.") and self.table().is_section("@flat"))):
            return None
        return next((other for other in self.moved_to(name) if self.table().has(other) and _is_twin(name, other)), None)

    @property
    def preamble(self) -> tuple[str, ...]:
        """Arguments for Hydra, which would write files where the run starts, and fail on a `${` in its name."""
        return ("hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=stdout") * self.has("@hydra")

    @property
    def sampled_logprobs(self) -> int:
        """The value of `logprobs` that asks for the sampled token's, which is also the most that it takes."""
        return int(self.has("@counts_logprobs_from_one"))

    @property
    def has_inference_servers(self) -> bool:
        """Whether it always generates through vLLM's servers; or can do so in Ray's actors."""
        return not self.has(f"{ENGINE}.async_engine")

    @property
    def has_off_policy_correction(self) -> bool:
        """Whether importance weights are set in that section, and serve any loss; or by `use_tis`, for PPO's."""
        return self.has(f"{ALGORITHM}.off_policy_correction.tis_ratio_type")

    @property
    def has_step_limit(self) -> bool:
        """Whether it can stop after a number of steps. Otherwise the adapter stops it."""
        return self.has("trainer.max_training_steps")

    @property
    def has_divisor(self) -> bool:
        """Whether a constant divisor of the loss can be chosen; or is the input + response limits."""
        return self.has(f"{ALGORITHM}.max_seq_len")


FLAT_NAMES = {
    f"{ENGINE}.num_engines": "generator.num_inference_engines",
    f"{ENGINE}.remote_urls": "generator.remote_inference_engine_urls",
    **{
        f"{ENGINE}.{kind}_parallel_size": f"{ENGINE}_{kind}_parallel_size"
        for kind in ("tensor", "pipeline", "data", "expert")
    },
    f"{ENGINE}.": "generator.",
}
"""The inference engine's keys, as skyrl-train names them."""
PACKING, OLD_PACKING = "trainer.remove_microbatch_padding", "trainer.use_sample_packing"
_WITHOUT_KEY: Mapping[str, Implied] = {
    # The loss.
    f"{ALGORITHM}.policy_loss_type": "regular",
    f"{ALGORITHM}.loss_reduction": "token_mean",
    f"{ALGORITHM}.grpo_norm_by_std": True,
    f"{ALGORITHM}.kl_estimator_type": "k3",
    f"{ALGORITHM}.use_entropy_loss": False,
    f"{ALGORITHM}.use_tis": False,
    # The optimiser.
    f"{OPTIMIZER}.scheduler": "constant_with_warmup",
    f"{OPTIMIZER}.num_warmup_steps": 0,
    f"{MEGATRON_OPTIMIZER}.optimizer_cpu_offload": False,
    **{f"{MEGATRON_OPTIMIZER}.{name}": value for name, value in MEGATRON_ADAM.items()},
    # The model and its split.
    "trainer.policy.model.lora.rank": 0,
    **{
        f"trainer.{role}.megatron_config.{kind}_parallel_size": 1
        for role in ("policy", "ref")
        for kind in ("tensor_model", "pipeline_model", "context", "expert_model")
    },
    "generator.eval_n_samples_per_prompt": 1,
    # What the run can do without.
    "trainer.log_path": None,
    "trainer.max_ckpts_to_keep": None,
    "trainer.policy.model.lora.lora_sync_path": None,
}
_MOVES = (
    ("generator.remote_inference_engine_urls", f"{ENGINE}.external_server_urls"),
    (f"{ENGINE}.remote_urls", f"{ENGINE}.external_server_urls"),
    ("generator.model_name", f"{ENGINE}.served_model_name"),
    *((old, new) for new, old in FLAT_NAMES.items()),
    *FLAT_NAMES.items(),
    (OLD_PACKING, PACKING),
    (PACKING, OLD_PACKING),
    *((f"trainer.{name}", f"trainer.policy.model.lora.{name}") for name in ("target_modules", "exclude_modules")),
    ("trainer.policy.megatron_config.torch_profiler_config.", "trainer.policy.torch_profiler_config."),
    *(
        (f"generator.{one}sampling_params.additional_kwargs.", f"generator.{one}sampling_params.")
        for one in ("", "eval_")
    ),
)
"""Names from other releases, each with what it may be called. Those that a tree's table has count."""
_ROPE_FOR_VLLM = rf"{ENGINE}\.engine_init_kwargs\.(rope_parameters|(hf_overrides\.)?rope_(scaling|theta))(\..+)?"
_ROPE = r"(trainer|generator(\.inference_engine|\.engine_init_kwargs)?)\.rope_(scaling|theta|parameters)(\..+)?"
_SERVING = (
    r"generator\.(inference_engine\.)?"
    r"(async_engine|enable_http_endpoint|http_endpoint_(host|port)|override_existing_update_group)"
)
_ROPE_ADVICE = (
    f"set rope_parameters, the same under {ENGINE}.engine_init_kwargs.hf_overrides and under "
    "trainer.policy.model_config_kwargs"
)


def _is_twin(old: str, new: str) -> bool:
    return new == PACKING or FLAT_NAMES.get(new, new.replace(f"{ENGINE}.", "generator.")) == old


def _release(name: str) -> SkyRLVersion:
    package = PACKAGES[name == _LAST_SKYRL_TRAIN]
    release = SkyRLVersion(
        framework="SkyRL",
        name=name,
        package=package,
        entrypoint=f"{package}.entrypoints.main_base",
        syntax=DotList(),
        keys_folder=_KEYS_FOLDER,
        without_key=_WITHOUT_KEY,
        moved_keys=_MOVES,
        evidence="trained" if name == _TRAINED else "parsed",
    )
    return _described(release)


def _described(version: SkyRLVersion) -> SkyRLVersion:
    """Work out a tree's names, syntax, metrics and cells."""
    table = version.table()
    names = {} if table.has(PACKING) else {PACKING: OLD_PACKING}
    if table.has(FLAT_NAMES[f"{ENGINE}.num_engines"]):
        names |= FLAT_NAMES
    version = replace(version, key_names=names, syntax=HydraOverrides() if table.has("@hydra") else DotList())
    refuses_rope = not table.has("trainer.rope_theta") and version.has_inference_servers
    removed = {f"{_ROPE}|{_ROPE_FOR_VLLM}": _ROPE_ADVICE} if refuses_rope else {}
    if version.has_inference_servers:
        removed[_SERVING] = "its engines are always asynchronous servers"
    return replace(
        version,
        removed_keys=removed,
        stale_keys=_ROPE_FOR_VLLM if refuses_rope else "",
        metrics=_metrics(table),
        support=dict(_cells(version)),
    )


def _metrics(table: KeyTable) -> dict[str, str]:
    return {
        "reward": "reward/avg_raw_reward",
        "eval_reward": "eval/all/avg_score",
        "entropy": "policy/policy_entropy",
        "loss": "policy/final_loss",
        "lr": "policy/policy_lr",
        "clip_fraction": f"policy/{'ppo_' if table.has('@logs_ppo_clip_ratio') else 'loss_metrics/'}clip_ratio",
        "response_tokens": f"generate/avg_{'assistant' if table.has('@logs_assistant_tokens') else 'num'}_tokens",
        "grad_norm": f"policy/{'raw_' if table.has('@logs_raw_grad_norm') else ''}grad_norm",
        **({} if table.has("@logs_ppo_clip_ratio") else {"logprob_gap": "policy/rollout_train_logprobs_abs_diff_mean"}),
    }


def _cells(version: SkyRLVersion) -> Iterator[tuple[str, Support]]:
    """List the cells in which a tree differs from the default release."""
    penalty = ("algorithm.overlong_fraction", "algorithm.overlong_penalty")
    no_hooks = unsupported("Its trainer lacks what rlrun's adapter extends")
    if version.has("@kl_without_gradient"):
        no_kl = unsupported("Its KL term has no gradient", "computed")
        yield from dict.fromkeys(("algorithm.kl_beta", "algorithm.kl_estimator"), no_kl).items()
    if not version.has("@trainer_hooks"):
        yield from dict.fromkeys(penalty, no_hooks).items()
    elif version.name == _LAST_SKYRL_TRAIN:  # The tests run its driver loop.
        yield from dict.fromkeys(penalty, exact("computed", "By rlrun's adapter; one turn only")).items()
    if not version.has_step_limit:
        yield "run.steps", exact("computed", "By rlrun's adapter")
    if not version.has_off_policy_correction:
        yield "algorithm.tis_cap", exact("parsed", "PPO's loss only")
    if not version.has("@minibatch_loss"):
        yield "algorithm.loss_aggregation", differs("parsed", "A token mean is taken in each micro-batch")
    if not version.has_divisor:
        yield "algorithm.loss_divisor", differs("parsed", "Always the input + response limits")
    if version.has("@sglang"):
        yield "rollout.engine", exact("parsed")
    if not version.has("@schedules_by_update"):
        yield "optim.schedule", exact("parsed", "Decays only on FSDP, with one update a rollout")
    if not version.has("trainer.max_tokens_per_microbatch"):
        yield "optim.micro_batch_tokens", unsupported()


def _recorded() -> list[str]:
    """List the releases that have a table: the default one, and then the others from the newest."""
    names = (file.stem for file in _KEYS_FOLDER.glob("*.txt"))
    return sorted(names, key=lambda name: (name == _TRAINED, numbers(name)), reverse=True)


VERSIONS = tuple(map(_release, _recorded()))


def version_of(run: Run) -> SkyRLVersion:
    return choose(VERSIONS, run.backend.version, run.installed)


def native_keys(run: Run) -> NativeKeys:
    return NativeKeys(run, version_of(run))
