"""SkyRL's keys as a Run: the inverse of `translate`."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from rlrun.backends.importing import ImportState, Reader, whole
from rlrun.backends.native.syntax import NativeArg, resolve_references
from rlrun.backends.native.version import choose
from rlrun.backends.skyrl import env, translate
from rlrun.backends.skyrl.backend import BACKEND
from rlrun.backends.skyrl.translate import ESTIMATOR, KL_TYPE, LOSS, REDUCTION
from rlrun.backends.skyrl.versions import (
    ALGORITHM,
    ENGINE,
    MEGATRON_ADAM,
    MEGATRON_OPTIMIZER,
    OLD_PACKING,
    OPTIMIZER,
    VERSIONS,
    SkyRLVersion,
)
from rlrun.backends.support import named_values
from rlrun.config.installed import Installed
from rlrun.findings import warning

_OWN_SECTIONS = re.compile(r"\+*(trainer\.(policy|placement|algorithm)\.|generator\.n_samples_per_prompt=)")
_EVAL = "generator.eval_sampling_params"
_LENGTH, _EVAL_LENGTH = (f"generator.{kind}sampling_params.max_generate_length" for kind in ("", "eval_"))


class SkyRLReader(Reader):
    """Reads a call of `main_base`, or of a module that takes its keys."""

    backend = BACKEND

    def recognises(self, entrypoint: str, words: Sequence[str]) -> bool:
        if entrypoint.endswith("main_generate"):
            return False
        return any(entrypoint == one.entrypoint for one in VERSIONS) or any(map(_OWN_SECTIONS.match, words))

    def version(self, entrypoint: str, words: Sequence[str]) -> str:
        return self.fitting(entrypoint, words)[0]

    def fitting(self, entrypoint: str, words: Sequence[str]) -> Sequence[str]:
        def misfits(version: SkyRLVersion) -> tuple[bool, int]:
            names, is_hydra = [word.partition("=")[0] for word in words], version.has("@hydra")
            fitting = [is_hydra if name.startswith(("+", "-")) else version.table().find(name) for name in names]
            return not entrypoint.startswith(f"{version.package}."), sum(not fits for fits in fitting)

        counts = {version.name: misfits(version) for version in VERSIONS}
        return [name for name, count in counts.items() if count == min(counts.values())]

    def parse(self, words: Sequence[str], version: str, installed: Installed | None = None) -> list[NativeArg]:
        """Read the arguments. An older name that the tree's parser renames is given under both names."""
        release, found = choose(VERSIONS, version, installed), super().parse(words, version, installed)
        return found + [one._replace(name=name) for one in found if (name := release.newer_name(one.name))]

    def read(self, state: ImportState, version: str) -> None:
        release = choose(VERSIONS, version, state.installed)
        state.begin(release, _defaults(state, release))
        resolve_references(state.args, state.defaults)
        if state.entrypoint != release.entrypoint:
            state.values["backend.entrypoint"] = state.entrypoint
        state.rename(translate.RENAMES)
        state.derive("model.path", lambda: state.text("trainer.policy.model.path"))
        state.one_file("env.train_data", "data.train_data")
        state.lora_alpha("trainer.policy.model.lora.alpha")
        if state.typed(f"{ALGORITHM}.temperature") == state.text("generator.sampling_params.temperature"):
            state.mark_equivalent("SkyRL takes it from the sampling's", f"{ALGORITHM}.temperature")
        if "trainer.logger" not in state:
            state.mark_equivalent("SkyRL's default logs to W&B; for that, set wandb.project", "trainer.logger")
        _loss_terms(state, release)
        _advantages(state)
        _policy_loss(state)
        _batches(state)
        _layout(state, release)
        _optimizer(state, release)
        _evaluation(state, release)
        _intervals(state)


def _defaults(state: ImportState, release: SkyRLVersion) -> dict[str, Any]:
    table = release.table()
    implied = {name: value for name, value in release.without_key.items() if not release.has(name)}
    defaults = table.defaults | {release.key_name(name): value for name, value in implied.items()}
    renamed = {name: newer for name in state.args if (newer := release.newer_name(name))}
    for name, newer in renamed.items():
        state.mark_equivalent(f"this SkyRL reads it as {newer}", name)
    if not renamed.keys() - {OLD_PACKING}:
        return defaults
    # config.py, from_cli_overrides, then starts from the YAML file, whose flat keys replace the nested ones.
    flat = {name.removeprefix("@flat."): table.default(name) for name in table.entries if name.startswith("@flat.")}
    moved = {newer: value for name, value in flat.items() if (newer := release.newer_name(name))}
    for name in moved.keys() & state.args.keys() - {*renamed.values()}:
        state.args[name] = moved[name]
    flat = {name: value for name, value in (flat | moved).items() if name in defaults}
    # The run has the newer names, and so gets the dataclasses' defaults unless these are written out.
    differing = {name: value for name, value in flat.items() if value != defaults[name] and "${" not in str(value)}
    state.args |= {name: value for name, value in differing.items() if name not in state.args}
    references = {name: value for name, value in flat.items() if "${" in str(value)}
    resolve_references(references, defaults | state.args)
    return defaults | flat | references


def _advantages(state: ImportState) -> None:
    sampling = f"{ALGORITHM}.dynamic_sampling.type"
    usual: dict[str, Collection[object]] = {ESTIMATOR: translate.ESTIMATORS.values(), sampling: (None, "filter")}
    if state.values.get("algorithm.kl_reward_beta"):
        usual[KL_TYPE] = ("k1",)
    if state.text(translate.CRITIC):
        usual[ESTIMATOR] = ("gae",)
    state.derive("algorithm.baseline", lambda: _word_for(state, translate.ESTIMATORS, usual))
    baseline = state.values.get("algorithm.baseline")
    if baseline in ("batch_mean", "critic", "leave_one_out"):
        state.values["algorithm.normalize_by_std"] = baseline != "leave_one_out"
    else:
        state.rename({f"{ALGORITHM}.grpo_norm_by_std": "algorithm.normalize_by_std"})
    state.derive("algorithm.dynamic_sampling", lambda: state[sampling] == "filter")
    if baseline == "native" and state.text(translate.CRITIC):
        _keep_defaults(state, translate.CRITIC_BATCH, translate.CRITIC_SPLIT)


def _word_for(state: ImportState, words: Mapping[str, str], usual: Mapping[str, Collection[object]]) -> str:
    """Return rlrun's word for the first key's value, or `native` if any of the keys has a value that it cannot give."""
    chief = next(iter(usual))
    unusual = [name for name, values in usual.items() if state[name] not in values]
    if not unusual:
        return "ppo" if state[chief] == "dual_clip" else state.key_for(words, chief)
    _keep_defaults(state, chief, *unusual)
    return "native"


def _keep_defaults(state: ImportState, *names: str) -> None:
    """Write out SkyRL's own values as native keys, where the script relies on them."""
    for name in names:
        if name not in state:
            state.companions[state.key_name(name)] = state[name]


def _policy_loss(state: ImportState) -> None:
    usual: dict[str, Collection[object]] = {
        LOSS: (*translate.LOSSES.values(), "dual_clip"),
        REDUCTION: translate.REDUCTIONS.values(),
    }
    if state.values.get("algorithm.kl_beta"):
        usual[KL_TYPE] = named_values("algorithm.kl_estimator")
    state.derive("algorithm.policy_loss", lambda: _word_for(state, translate.LOSSES, usual))
    if state.text(LOSS) == "dual_clip":
        state.derive("algorithm.dual_clip", lambda: state[f"{ALGORITHM}.clip_ratio_c"])
    prefix = f"{ALGORITHM}.cispo.cispo_" if state.text(LOSS) == "cispo" else f"{ALGORITHM}."
    state.rename(
        {f"{prefix}eps_clip_low": "algorithm.clamp_eps_lower", f"{prefix}eps_clip_high": "algorithm.clamp_eps_upper"}
    )
    state.derive("algorithm.loss_aggregation", lambda: state.key_for(translate.REDUCTIONS, REDUCTION))
    if state.values.get("algorithm.loss_aggregation") == "constant":
        divisor = f"{ALGORITHM}.max_seq_len"
        state.derive("algorithm.loss_divisor", lambda: state[divisor] or _context(state) + state[_LENGTH])


def _loss_terms(state: ImportState, release: SkyRLVersion) -> None:
    def switched(switch: str, name: str) -> Any:
        return state[f"{ALGORITHM}.{name}"] if state[f"{ALGORITHM}.{switch}"] else 0.0

    state.derive("algorithm.kl_beta", partial(switched, "use_kl_loss", "kl_loss_coef"))
    state.derive("algorithm.kl_reward_beta", partial(switched, "use_kl_in_reward", "kl_loss_coef"))
    state.derive("algorithm.entropy_bonus", partial(switched, "use_entropy_loss", "entropy_loss_coef"))
    if state.text(f"{ALGORITHM}.kl_loss_coef") == 0:
        reason = "a coefficient of 0 turns it off"
        state.mark_equivalent(reason, f"{ALGORITHM}.use_kl_loss", f"{ALGORITHM}.use_kl_in_reward")
    if state.values.get("algorithm.kl_beta") and release.has("@kl_without_gradient"):
        state.values["algorithm.kl_beta"] = 0.0
        state.mark_equivalent("this SkyRL's KL term has no gradient", f"{ALGORITHM}.use_kl_loss")
        message = (
            f"The script asks for a KL in the loss, but in {release.table().title} that term has no gradient, so it "
            "trains without one. The experiment does the same. algorithm.kl_reward_beta is a KL that works there."
        )
        state.findings.append(warning("ignored-key", message, "algorithm.kl_beta"))
    if state.values.get("algorithm.kl_beta") != 0:
        state.derive("algorithm.kl_estimator", lambda: state[f"{ALGORITHM}.kl_estimator_type"])
    correction = f"{ALGORITHM}.off_policy_correction"
    kind, cap = f"{correction}.tis_ratio_type", f"{correction}.token_tis_ratio_clip_high"
    if state.text(kind):
        state.derive("algorithm.tis_cap", lambda: {"token": state[cap]}[state[kind]])
    else:
        state.derive("algorithm.tis_cap", lambda: switched("use_tis", "tis_imp_ratio_cap") or None)
        if state.values.get("algorithm.tis_cap"):
            state.assume(kind, "token")
            state.assume(cap, state.values["algorithm.tis_cap"])
    if state.values.get("algorithm.tis_cap"):
        state.mark_equivalent("either asks for the sampled token's probability", "generator.sampling_params.logprobs")


def _optimizer(state: ImportState, release: SkyRLVersion) -> None:
    scheduler, warmup = f"{OPTIMIZER}.scheduler", f"{OPTIMIZER}.num_warmup_steps"
    state.derive("optim.schedule", lambda: state.key_for(translate.SCHEDULERS, scheduler))
    state.derive("optim.warmup_steps", lambda: state.in_rollouts(warmup))
    state.derive("optim.grad_clip", lambda: state.positive(f"{OPTIMIZER}.max_grad_norm"))
    is_megatron = state.values.get("backend.engine") == "megatron"
    if release.has("@betas_for_megatron") or not is_megatron:
        state.derive("optim.adam_beta1", lambda: state[f"{OPTIMIZER}.adam_betas"][0])
        state.derive("optim.adam_beta2", lambda: state[f"{OPTIMIZER}.adam_betas"][1])
    if is_megatron:
        for name, default in MEGATRON_ADAM.items():
            state.assume(f"{MEGATRON_OPTIMIZER}.{name}", default)
            state.rename({f"{MEGATRON_OPTIMIZER}.{name}": f"optim.{name}"})
        state.derive("optim.offload", lambda: bool(state[f"{MEGATRON_OPTIMIZER}.optimizer_cpu_offload"]))
    else:
        state.rename({"trainer.policy.fsdp_config.cpu_offload": "optim.offload"})


def _context(state: ImportState) -> Any:
    return state.first("generator.max_input_length", "trainer.max_prompt_length")


def _batches(state: ImportState) -> None:
    step, update = "trainer.train_batch_size", "trainer.policy_mini_batch_size"
    state.derive("algorithm.minibatches", lambda: whole(state[step], state[update]))
    state.derive("optim.micro_batch_tokens", lambda: state.positive("trainer.max_tokens_per_microbatch"))
    if not state.values.get("optim.micro_batch_tokens"):
        state.derive("optim.micro_batch_size", lambda: state["trainer.micro_train_batch_size_per_gpu"])
    state.rename({"trainer.max_prompt_length": "rollout.max_prompt_tokens", _LENGTH: "rollout.max_response_tokens"})
    state.assume("generator.max_input_length", state.text("trainer.max_prompt_length"))
    if state.values.get("rollout.max_turns") != 1:
        state.derive("rollout.max_total_tokens", lambda: _context(state) + state[_LENGTH])
    elif state.text("environment.env_class") in env.SINGLE_TURN_ENVS and "backend.entrypoint" not in state.values:
        reason = "with one turn, only trainer.max_prompt_length limits the input"
        state.mark_equivalent(reason, "generator.max_input_length")
    else:
        reason = "it is the prompt's limit, unless rollout.max_turns is above 1; this env may take more turns"
        state.mark_changed(reason, "generator.max_input_length")


def _evaluation(state: ImportState, release: SkyRLVersion) -> None:
    state.derive("run.eval_every", lambda: state.positive("trainer.eval_interval"))
    if state.values.get("run.eval_every", 1) is None:
        state.mark_equivalent("0 and -1 both mean never", "trainer.eval_interval")
        return
    state.one_file("env.eval_data", "data.val_data")
    # In a dataclass, any of the section's keys resets the others. Hydra's config refers to training's length.
    is_reset = any(name.startswith(f"{_EVAL}.") for name in state.args)
    if release.has("@hydra") or release.has("@merges_yaml") or not is_reset:
        state.assume(_EVAL_LENGTH, state.text(_LENGTH))
    elif not any(release.newer_name(name) for name in state.args.keys() - {OLD_PACKING}):
        state.assume(f"{_EVAL}.temperature", state.defaults["generator.sampling_params.temperature"])
    state.rename(translate.EVAL_RENAMES)
    state.mark_changed("an evaluation has the same limit as training", _EVAL_LENGTH)
    state.mark_equivalent("rlrun also evaluates before training", "trainer.eval_before_train")


def _layout(state: ImportState, release: SkyRLVersion) -> None:
    engine = {name: f"{ENGINE}.{name}" for name in ("backend", "num_engines", "tensor_parallel_size")}
    state.derive("rollout.engine", lambda: {"vllm": None, "sglang": "sglang"}[state[engine["backend"]]])
    if state["trainer.strategy"] == "megatron":
        state.values["backend.engine"] = "megatron"
        state.rename(
            {f"trainer.policy.megatron_config.{name}": key for name, key in translate.MEGATRON_RENAMES.items()}
        )
    else:
        state.rename({"trainer.policy.sequence_parallel_size": "model.parallel.context"})
        if state.text("trainer.strategy") == "fsdp" and release.has("@fsdp1"):
            state.mark_changed("this is its name for FSDP 1, and rlrun uses FSDP 2", "trainer.strategy")
        elif state.text("trainer.strategy") in ("fsdp", "fsdp2"):
            state.mark_equivalent("this is its name for FSDP 2, which rlrun uses", "trainer.strategy")
    for kind in ("pipeline", "data"):
        name = f"{ENGINE}.{kind}_parallel_size"
        if state.text(name) == 1:
            state.mark_equivalent("it is SkyRL's default", name)

    def separate() -> Any:
        colocated = state["trainer.placement.colocate_all"]
        return 0 if colocated else state[engine["num_engines"]] * state[engine["tensor_parallel_size"]]

    def reserved() -> int:
        has_reference = state.known("algorithm.kl_beta") or state.known("algorithm.kl_reward_beta")
        is_apart = {
            "ref": has_reference and not state[translate.SHARED_REFERENCE],
            "critic": state.text(translate.CRITIC),
        }
        sizes = [translate.placement_keys(role) for role in is_apart if is_apart[role] and separate()]
        for names in sizes:
            _keep_defaults(state, *names)
        return sum(state[nodes] * state[each] for nodes, each in sizes)

    nodes, each = translate.placement_keys("policy")
    state.place(lambda: state[nodes], lambda: state[each], separate, reserved=reserved)
    if not state.unknown.keys().isdisjoint(("hardware.nodes", "hardware.gpus_per_node")):
        state.mark_equivalent("the engines fill the GPUs that generate", engine["num_engines"])
    splits = (f"trainer.ref.megatron_config.{name}" for name in translate.MEGATRON_RENAMES)
    state.mark_equivalent(
        "the reference model is split as the policy is", "trainer.ref.sequence_parallel_size", *splits
    )


def _intervals(state: ImportState) -> None:
    steps, epochs = "trainer.max_training_steps", "trainer.epochs"
    if steps in state:
        state.derive("run.steps", lambda: state[steps])
        state.length_by_steps(steps, epochs)
    else:
        state.derive("run.epochs", lambda: state[epochs])
    interval = "trainer.ckpt_interval"
    state.derive("run.save_every", lambda: None if state[interval] == translate.RARELY else state.positive(interval))
    state.derive("run.keep_checkpoints", lambda: state.positive("trainer.max_ckpts_to_keep"))
    state.mark_equivalent("rlrun saves once, at the end", interval)
    state.mark_equivalent("rlrun removes the older checkpoints itself", "trainer.max_ckpts_to_keep")
    state.resumes_itself("trainer.resume_mode", "trainer.resume_path")


READER = SkyRLReader()
