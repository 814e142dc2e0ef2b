"""verl's keys as a Run: the inverse of `settings`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rlrun.backends.importing import ImportState, NativeArg, NotSettledError, Reader, whole
from rlrun.backends.mapping import Setting
from rlrun.backends.native import syntax
from rlrun.backends.verl import importing_loss, key_table, layout, moves, settings
from rlrun.backends.verl.backend import ENTRYPOINT
from rlrun.backends.verl.defaults import defaults
from rlrun.backends.verl.settings import ACTOR, MODEL, REF, ROLLOUT
from rlrun.config.schema import Run
from rlrun.findings import warning

_OWN_SECTIONS = re.compile(r"\+*(actor_rollout_ref\.|algorithm\.adv_estimator=)")
_CONFIGS = {"ppo_trainer": "fsdp", "ppo_megatron_trainer": "megatron"}
_BEFORE_0_3 = f"{ACTOR}.fsdp_config.grad_offload"
_OF_OLD_RELEASES = re.compile(r"fsdp_config\.grad_offload$|micro_batch_size$")


class VerlReader(Reader):
    own_configs = tuple(_CONFIGS)

    def recognises(self, entrypoint: str, words: Sequence[str]) -> bool:
        if re.search(r"main_(generation|eval)|sft_trainer", entrypoint):
            return False
        return entrypoint == ENTRYPOINT or any(map(_OWN_SECTIONS.match, words))

    def version(self, entrypoint: str, words: Sequence[str]) -> str:
        names = [word.partition("=")[0] for word in words if "=" in word and not word.startswith("-")]
        if any("megatron" in word for word in words if re.match(r"-|model_engine|ppo_|.*actor\.strategy=", word)):
            return layout.CURRENT

        def misfits(version: str) -> int:
            table = key_table.shipped(version, "fsdp")
            old = (moves.is_still_accepted(name.lstrip("+")) or bool(_OF_OLD_RELEASES.search(name)) for name in names)
            moved = sum(old) if version == layout.CURRENT else 0
            # Hydra refuses a `+` before a key that the config has, and its lack before any other.
            plain = (name for name in names if not name.startswith("++"))
            return moved + sum(table.is_in_yaml(name.lstrip("+")) == name.startswith("+") for name in plain)

        return min((layout.CURRENT, layout.LEGACY), key=misfits)

    def parse(self, words: Sequence[str], version: str) -> list[NativeArg]:
        return syntax.overrides(words, syntax.hydra_value)

    def managed(self, run: Run) -> Iterable[Setting]:
        return settings.decided(run, Path())

    def read(self, reading: ImportState, version: str) -> None:
        is_legacy, on_megatron = version == layout.LEGACY, _on_megatron(reading)
        reading.defaults = defaults(version, "megatron" if on_megatron else "fsdp")
        syntax.resolve_references(reading.given, reading.defaults)
        if reading.entrypoint != ENTRYPOINT:
            reading.values["backend.entrypoint"] = reading.entrypoint
        gone = (name for name in reading.given if name.endswith("fsdp_config.grad_offload"))
        reading.mark_equivalent("since verl 0.3, gradients are offloaded with the parameters", *gone)
        if _BEFORE_0_3 in reading:
            message = (
                f"{_BEFORE_0_3} is a key of verl before 0.3, which had no dual clip and an entropy bonus of 0.001. "
                f"The experiment has the defaults of {version}. For that verl's, add algorithm.dual_clip=null"
                f"{'' if f'{ACTOR}.entropy_coeff' in reading else ' algorithm.entropy_bonus=0.001'}."
            )
            reading.findings.append(warning("older-script", message, "algorithm.dual_clip"))
        reading.rename(settings.RENAMES)
        if "trainer.logger" not in reading:
            reading.mark_equivalent("verl's default also logs to W&B; for that, set wandb.project", "trainer.logger")
        _inputs(reading, is_legacy=is_legacy)
        _placement(reading)
        _megatron(reading) if on_megatron else _fsdp(reading, is_legacy=is_legacy)
        importing_loss.advantages(reading, is_legacy=is_legacy)
        importing_loss.loss(reading, is_legacy=is_legacy)
        _batches(reading)
        _generation(reading, is_legacy=is_legacy)
        importing_loss.overlong_penalty(reading, is_legacy=is_legacy)
        _steps(reading)


def _on_megatron(given: ImportState) -> bool:
    config = str(given.given.get("--config-name", "")).removesuffix(".yaml")
    if config in _CONFIGS:
        given.mark_equivalent("rlrun chooses verl's own config by backend.engine", "--config-name", "--config-path")
    return "megatron" in (_CONFIGS.get(config), given["model_engine"], given[f"{ACTOR}.strategy"])


def _inputs(given: ImportState, *, is_legacy: bool) -> None:
    given.derive("model.path", lambda: given.text(f"{MODEL}.path"))
    for key, name in settings.DATA.items():
        given.one_file(key, name)
    given.derive("rollout.max_prompt_tokens", lambda: given["data.max_prompt_length"])
    if f"{ROLLOUT}.response_length" in given:  # It is this one that limits a response.
        given.defaults["data.max_response_length"] = given.text(f"{ROLLOUT}.response_length")
    given.derive("rollout.max_response_tokens", lambda: given["data.max_response_length"])
    for name, twin in (("prompt_length", "data.max_prompt_length"), ("response_length", "data.max_response_length")):
        if given.given.get(f"{ROLLOUT}.{name}") == given.text(twin):
            given.mark_equivalent(f"verl takes it from {twin}", f"{ROLLOUT}.{name}")
    if given.text("data.truncation") == "error":
        given.mark_equivalent(
            "a prompt that is too long is left out, where verl would fail", "data.filter_overlong_prompts"
        )
        if given.entrypoint == ENTRYPOINT:
            given.mark_equivalent("it is verl's default, and no prompt is left for it to refuse", "data.truncation")
    else:
        given.mark_changed("a prompt that is too long is left out, and not cut", "data.filter_overlong_prompts")
    # 0.4.1 orders the data with the seed 1. Later versions leave that to chance, and seed all else with 42.
    given.defaults["data.seed"] = 1 if is_legacy else given.text(f"{ROLLOUT}.seed")
    given.derive("run.seed", lambda: given.first("data.seed", f"{ACTOR}.megatron.seed", "data.seed"))


def _placement(given: ImportState) -> None:
    mode = "trainer.v1.trainer_mode"

    def separate() -> Any:
        return (
            given[f"{ROLLOUT}.nnodes"] * given[f"{ROLLOUT}.n_gpus_per_node"] if given[mode] == "separate_async" else 0
        )

    given.place(lambda: given["trainer.nnodes"], lambda: given["trainer.n_gpus_per_node"], separate)
    for key in ("rollout.asynchronous", "rollout.partial"):
        given.derive(key, lambda: given[mode] in ("colocate_async", "separate_async"))


def _batches(given: ImportState) -> None:
    given.derive(
        "algorithm.minibatches", lambda: whole(given["data.train_batch_size"], given[f"{ACTOR}.ppo_mini_batch_size"])
    )
    if f"{ACTOR}.ppo_mini_batch_size" in given.unmapped:  # What is left once that key is removed, and not a preset's.
        given.values["algorithm.minibatches"] = 1
    dynamic, micro = f"{ACTOR}.use_dynamic_bsz", f"{ACTOR}.ppo_micro_batch_size"

    def on_each_gpu(name: str) -> Any:
        """The older spelling counts the samples of all GPUs."""
        if name not in given:
            return given[f"{name}_per_gpu"]
        gpus = given["trainer.nnodes"] * given["trainer.n_gpus_per_node"]
        return max(1, given[name] * given.known("model.parallel.context") // gpus)

    given.derive(
        "optim.micro_batch_tokens", lambda: given[f"{ACTOR}.ppo_max_token_len_per_gpu"] if given[dynamic] else None
    )
    given.derive("optim.micro_batch_size", lambda: None if given[dynamic] else on_each_gpu(micro))
    given.mark_equivalent("rlrun writes the size for each GPU, which verl derives from it", micro)
    for role in (ROLLOUT, REF):
        given.mark_equivalent(
            "it only sizes a forward pass, as the actor's does now", f"{role}.log_prob_micro_batch_size"
        )
        given.mark_equivalent(
            "it only sizes a forward pass, and follows the actor's", f"{role}.log_prob_use_dynamic_bsz"
        )


def _fsdp(given: ImportState, *, is_legacy: bool) -> None:
    given.rename(settings.FSDP_RENAMES)
    # 0.9.1 still reads the older spellings.
    for table in (
        [settings.LEGACY_FSDP_RENAMES] if is_legacy else [settings.CURRENT_FSDP_RENAMES, settings.LEGACY_FSDP_RENAMES]
    ):
        given.rename({name: key for name, key in table.items() if not name.startswith(REF)})
    if not is_legacy:
        given.mark_equivalent("this verl has a newer name for it", *settings.LEGACY_FSDP_RENAMES, f"{ACTOR}.grad_clip")
        for name, key in settings.CURRENT_FSDP_RENAMES.items():
            given.defaults[name] = given.values.get(key)
        given.mark_equivalent("the reference model is split as the actor is", f"{REF}.ulysses_sequence_parallel_size")
    _lora_alpha(given, f"{MODEL}.lora_alpha")
    given.derive("optim.adam_beta1", lambda: given[f"{ACTOR}.optim.betas"][0])
    given.derive("optim.adam_beta2", lambda: given[f"{ACTOR}.optim.betas"][1])
    clip = f"{ACTOR}.grad_clip" if is_legacy or f"{ACTOR}.grad_clip" in given else f"{ACTOR}.optim.clip_grad"
    given.derive("optim.grad_clip", lambda: given.positive(clip) if given[clip] else 0)
    given.defaults[f"{ACTOR}.optim.clip_grad"] = given.text(clip)


def _megatron(given: ImportState) -> None:
    given.values["backend.engine"] = "megatron"
    given.defaults["model_engine"] = "megatron"
    given.rename(settings.MEGATRON_RENAMES)
    _lora_alpha(given, f"{MODEL}.lora.alpha")
    given.derive("optim.grad_clip", lambda: given.positive(f"{ACTOR}.optim.clip_grad"))
    recompute = f"{ACTOR}.megatron.override_transformer_config.recompute"
    parts = [given.text(f"{recompute}_{part}") for part in ("granularity", "method", "num_layers")]
    given.values["model.recompute"] = parts == ["full", "uniform", 1]
    given.mark_equivalent(
        "the Megatron engine does not read it", f"{MODEL}.enable_gradient_checkpointing", f"{ACTOR}.grad_clip"
    )
    given.mark_equivalent(
        "the Megatron engine does not read it", f"{ACTOR}.optim.betas", f"{ACTOR}.ulysses_sequence_parallel_size"
    )


def _lora_alpha(given: ImportState, name: str) -> None:
    if given.values.get("model.lora.rank") != 0:
        given.derive("model.lora.alpha", lambda: given[name])


def _generation(given: ImportState, *, is_legacy: bool) -> None:
    given.derive("rollout.engine", lambda: {"vllm": None, "sglang": "sglang"}[given[f"{ROLLOUT}.name"]])
    samples, temperature = f"{ROLLOUT}.val_kwargs.do_sample", f"{ROLLOUT}.val_kwargs.temperature"
    given.derive("rollout.eval_temperature", lambda: given[temperature] if given[samples] or not is_legacy else 0.0)
    if not is_legacy or given.text(temperature) == 0:
        given.mark_equivalent("the temperature alone decides whether an evaluation samples", samples)
    elif given.text(samples) is False:
        message = (
            f"{temperature} does nothing without val_kwargs.do_sample=True: evaluations are greedy. "
            f"If it is meant, add rollout.eval_temperature={given.text(temperature)}."
        )
        given.findings.append(warning("ignored-key", message, "rollout.eval_temperature"))

    switch, limit = f"{ROLLOUT}.multi_turn.enable", f"{ROLLOUT}.multi_turn.max_assistant_turns"
    loop = given.text(f"{ROLLOUT}.agent.default_agent_loop")

    def turns() -> Any:
        has_turns = given[switch] or (not is_legacy and (loop not in (None, "single_turn_agent") or limit in given))
        if has_turns and limit not in given:
            raise NotSettledError("is the most turns of the model, which the script does not limit")
        return given[limit] if has_turns else 1

    given.derive("rollout.max_turns", turns)
    if given.values.get("rollout.max_turns") == 1:
        given.defaults[limit] = 1
    else:
        given.derive(
            "rollout.max_total_tokens", lambda: given["data.max_prompt_length"] + given["data.max_response_length"]
        )
    if not is_legacy:
        given.mark_equivalent("the agent loop and its limit decide on the turns", switch)


def _steps(given: ImportState) -> None:
    steps, epochs = "trainer.total_training_steps", "trainer.total_epochs"
    if given.text("trainer.val_only") is True:
        given.derive("run.steps", lambda: int(not given["trainer.val_only"]))
        given.mark_equivalent("the run only evaluates", steps, epochs, "trainer.save_freq")
    elif steps in given:
        given.derive("run.steps", lambda: given[steps])
        given.length_by_steps(steps, epochs)
    else:
        given.derive("run.epochs", lambda: given[epochs])
    ratio, count = f"{ACTOR}.optim.lr_warmup_steps_ratio", f"{ACTOR}.optim.lr_warmup_steps"

    def warmup() -> Any:
        if given.positive(count) or not given[ratio]:
            updates = given.known("algorithm.minibatches") if given.known("rollout.separate_gpus") else 1
            return whole(given.positive(count) or 0, updates)
        if steps not in given:
            raise NotSettledError(f"is {given[ratio]:g} of the run's steps, which depend on the size of the data")
        return int(given[ratio] * given[steps])

    given.derive("optim.warmup_steps", warmup)
    given.mark_equivalent("rlrun writes the warm-up in steps", ratio, count)
    for name, key in (("test_freq", "run.eval_every"), ("save_freq", "run.save_every")):
        given.derive(key, partial(given.positive, f"trainer.{name}"))
    kept, only_newest = "trainer.max_actor_ckpt_to_keep", "trainer.remove_previous_ckpt_in_save"
    given.derive("run.keep_checkpoints", lambda: 1 if given[only_newest] else given.positive(kept))
    if given.values.get("run.eval_every", 1) is None:
        given.mark_equivalent("0 and -1 both mean never", "trainer.test_freq")
    if given.values.get("run.save_every", 1) is None:
        given.mark_equivalent("rlrun saves once, at the end", "trainer.save_freq")
    given.resumes_itself("trainer.resume_mode", "trainer.resume_from_path")
    given.mark_equivalent("rlrun removes the older checkpoints itself", kept, only_newest)


READER = VerlReader()
