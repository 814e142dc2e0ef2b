"""SkyRL's keys as a Run: the inverse of `settings`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rlrun.backends.importing import ImportState, NativeArg, Reader, whole
from rlrun.backends.mapping import Setting
from rlrun.backends.native import syntax
from rlrun.backends.skyrl import settings
from rlrun.backends.skyrl.dialects import CURRENT, ENGINE, LEGACY, Dialect
from rlrun.backends.skyrl.key_table import table_for
from rlrun.backends.skyrl.settings import ALGORITHM, MEGATRON_OPTIMIZER, OPTIMIZER
from rlrun.config.schema import Run

_OWN_SECTIONS = re.compile(r"\+*(trainer\.(policy|placement|algorithm)\.|generator\.n_samples_per_prompt=)")
_LENGTH, _EVAL_LENGTH = (f"generator.{kind}sampling_params.max_generate_length" for kind in ("", "eval_"))


class SkyRLReader(Reader):
    def recognises(self, entrypoint: str, words: Sequence[str]) -> bool:
        if entrypoint.endswith("main_generate"):
            return False
        return entrypoint in (CURRENT.entrypoint, LEGACY.entrypoint) or any(map(_OWN_SECTIONS.match, words))

    def version(self, entrypoint: str, words: Sequence[str]) -> str:
        def misfits(dialect: Dialect) -> tuple[bool, int]:
            table, package = table_for(dialect.version), dialect.entrypoint.partition(".")[0]
            names = (word.partition("=")[0] for word in words)
            unknown = sum(not dialect.is_legacy if name[:1] in ("+", "-") else not table.find(name) for name in names)
            return not entrypoint.startswith(f"{package}."), unknown

        return min((CURRENT, LEGACY), key=misfits).version

    def parse(self, words: Sequence[str], version: str) -> list[NativeArg]:
        return syntax.overrides(words, syntax.hydra_value if version == LEGACY.version else syntax.yaml_value)

    def managed(self, run: Run) -> Iterable[Setting]:
        return settings.decided(run, Path(), run.run.steps or 0)

    def read(self, reading: ImportState, version: str) -> None:
        dialect = LEGACY if version == LEGACY.version else CURRENT
        reading.defaults = {name: key.default for name, key in table_for(version).keys.items()}
        reading.defaults[f"{OPTIMIZER}.adam_betas"] = [0.9, 0.999]  # The table has no lists.
        syntax.resolve_references(reading.given, reading.defaults)
        if reading.entrypoint != dialect.entrypoint:
            reading.values["backend.entrypoint"] = reading.entrypoint
        reading.rename({dialect.name_of(name): key for name, key in settings.RENAMES.items()})
        reading.derive("model.path", lambda: reading.text("trainer.policy.model.path"))
        reading.one_file("env.train_data", "data.train_data")
        if reading.values.get("model.lora.rank") != 0:
            reading.derive("model.lora.alpha", lambda: reading["trainer.policy.model.lora.alpha"])
        if "trainer.logger" not in reading:
            reading.mark_equivalent("SkyRL's default logs to W&B; for that, set wandb.project", "trainer.logger")
        _policy_loss(reading)
        _loss_terms(reading)
        _batches(reading)
        _layout(reading, dialect)
        _optimizer(reading, dialect)
        _evaluation(reading, dialect)
        _intervals(reading)


def _policy_loss(given: ImportState) -> None:
    estimator, loss = f"{ALGORITHM}.advantage_estimator", f"{ALGORITHM}.policy_loss_type"
    given.derive("algorithm.baseline", lambda: {"grpo": "group_mean", "rloo": "leave_one_out"}[given[estimator]])
    given.derive(
        "algorithm.normalize_by_std", lambda: given[f"{ALGORITHM}.grpo_norm_by_std"] and given.text(estimator) != "rloo"
    )
    given.used -= {estimator} & given.unmapped
    given.derive(
        "algorithm.dynamic_sampling", lambda: {None: False, "filter": True}[given[f"{ALGORITHM}.dynamic_sampling.type"]]
    )
    given.derive("algorithm.policy_loss", lambda: "ppo" if given[loss] in ("regular", "dual_clip") else given[loss])
    if given.text(loss) == "dual_clip":
        given.derive("algorithm.dual_clip", lambda: given[f"{ALGORITHM}.clip_ratio_c"])
    prefix = f"{ALGORITHM}.cispo.cispo_" if given.text(loss) == "cispo" else f"{ALGORITHM}."
    given.rename(
        {f"{prefix}eps_clip_low": "algorithm.clamp_eps_lower", f"{prefix}eps_clip_high": "algorithm.clamp_eps_upper"}
    )
    given.derive(
        "algorithm.loss_aggregation", lambda: given.key_for(settings.REDUCTIONS, f"{ALGORITHM}.loss_reduction")
    )
    if given.values.get("algorithm.loss_aggregation") == "constant":
        divisor = f"{ALGORITHM}.max_seq_len"
        given.derive("algorithm.loss_divisor", lambda: given[divisor] or _context(given) + given[_LENGTH])


def _loss_terms(given: ImportState) -> None:
    def switched(switch: str, name: str) -> Any:
        return given[f"{ALGORITHM}.{name}"] if given[f"{ALGORITHM}.{switch}"] else 0.0

    given.derive("algorithm.kl_beta", partial(switched, "use_kl_loss", "kl_loss_coef"))
    given.derive("algorithm.kl_reward_beta", partial(switched, "use_kl_in_reward", "kl_loss_coef"))
    given.derive("algorithm.entropy_bonus", partial(switched, "use_entropy_loss", "entropy_loss_coef"))
    if given.text(f"{ALGORITHM}.kl_loss_coef") == 0:
        given.mark_equivalent(
            "a coefficient of 0 turns it off", f"{ALGORITHM}.use_kl_loss", f"{ALGORITHM}.use_kl_in_reward"
        )
    if given.values.get("algorithm.kl_beta") != 0:
        given.derive("algorithm.kl_estimator", lambda: given[f"{ALGORITHM}.kl_estimator_type"])
    kind, cap = (
        f"{ALGORITHM}.off_policy_correction.{name}" for name in ("tis_ratio_type", "token_tis_ratio_clip_high")
    )
    if given.text(kind):
        given.derive("algorithm.tis_cap", lambda: {"token": given[cap]}[given[kind]])
    else:
        given.derive("algorithm.tis_cap", lambda: switched("use_tis", "tis_imp_ratio_cap") or None)
        if given.values.get("algorithm.tis_cap"):
            given.defaults |= {kind: "token", cap: given.values["algorithm.tis_cap"]}
    if given.values.get("algorithm.tis_cap"):
        given.mark_equivalent("either asks for the sampled token's probability", "generator.sampling_params.logprobs")


def _context(given: ImportState) -> Any:
    return given.first("generator.max_input_length", "trainer.max_prompt_length")


def _batches(given: ImportState) -> None:
    given.derive(
        "algorithm.minibatches",
        lambda: whole(given["trainer.train_batch_size"], given["trainer.policy_mini_batch_size"]),
    )
    given.derive("optim.micro_batch_tokens", lambda: given.positive("trainer.max_tokens_per_microbatch"))
    if not given.values.get("optim.micro_batch_tokens"):
        given.derive("optim.micro_batch_size", lambda: given["trainer.micro_train_batch_size_per_gpu"])
    given.rename({"trainer.max_prompt_length": "rollout.max_prompt_tokens", _LENGTH: "rollout.max_response_tokens"})
    given.defaults["generator.max_input_length"] = given.text("trainer.max_prompt_length")
    if given.values.get("rollout.max_turns") != 1:
        given.derive("rollout.max_total_tokens", lambda: _context(given) + given[_LENGTH])
    else:
        given.mark_equivalent(
            "with one turn, only trainer.max_prompt_length limits the input", "generator.max_input_length"
        )


def _layout(given: ImportState, dialect: Dialect) -> None:
    engine = {name: dialect.name_of(f"{ENGINE}.{name}") for name in ("backend", "num_engines", "tensor_parallel_size")}
    given.derive("rollout.engine", lambda: {"vllm": None, "sglang": "sglang"}[given[engine["backend"]]])
    if given["trainer.strategy"] == "megatron":
        given.values["backend.engine"] = "megatron"
        given.rename({f"trainer.policy.megatron_config.{name}": key for name, key in settings.MEGATRON_RENAMES.items()})
    else:
        given.rename({"trainer.policy.sequence_parallel_size": "model.parallel.context"})
        if given.text("trainer.strategy") in ("fsdp", "fsdp2"):
            given.mark_equivalent("this is its name for FSDP 2, which rlrun uses", "trainer.strategy")
    for kind in ("pipeline", "data"):
        if given.text(name := dialect.name_of(f"{ENGINE}.{kind}_parallel_size")) == 1:
            given.mark_equivalent("it is SkyRL's default", name)

    def separate() -> Any:
        colocated = given["trainer.placement.colocate_all"]
        return 0 if colocated else given[engine["num_engines"]] * given[engine["tensor_parallel_size"]]

    policy = "trainer.placement.policy_num"
    given.place(lambda: given[f"{policy}_nodes"], lambda: given[f"{policy}_gpus_per_node"], separate)
    given.mark_equivalent("the reference model is split as the policy is", "trainer.ref.sequence_parallel_size")


def _optimizer(given: ImportState, dialect: Dialect) -> None:
    scheduler, warmup = f"{OPTIMIZER}.scheduler", f"{OPTIMIZER}.num_warmup_steps"
    given.derive("optim.schedule", lambda: given.key_for(settings.SCHEDULERS, scheduler))

    def rollouts() -> int:
        updates = given.known("algorithm.minibatches") * given.known("algorithm.passes") if given[warmup] else 1
        if given[warmup] % updates:
            given.mark_changed(f"a warm-up is a whole number of rollouts, of {updates} updates each", warmup)
        return int(-(-given[warmup] // updates))

    given.derive("optim.warmup_steps", rollouts)
    given.derive("optim.grad_clip", lambda: given.positive(f"{OPTIMIZER}.max_grad_norm"))
    is_megatron = given.values.get("backend.engine") == "megatron"
    if not (is_megatron and dialect.is_legacy):
        given.derive("optim.adam_beta1", lambda: given[f"{OPTIMIZER}.adam_betas"][0])
        given.derive("optim.adam_beta2", lambda: given[f"{OPTIMIZER}.adam_betas"][1])
    if is_megatron:
        names = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_eps": 1e-8}
        given.defaults |= {f"{MEGATRON_OPTIMIZER}.{name}": value for name, value in names.items()}
        given.rename({f"{MEGATRON_OPTIMIZER}.{name}": f"optim.{name}" for name in names})
        given.derive("optim.offload", lambda: bool(given[f"{MEGATRON_OPTIMIZER}.optimizer_cpu_offload"]))
    else:
        given.rename({"trainer.policy.fsdp_config.cpu_offload": "optim.offload"})


def _evaluation(given: ImportState, dialect: Dialect) -> None:
    given.derive("run.eval_every", lambda: given.positive("trainer.eval_interval"))
    if given.values.get("run.eval_every", 1) is None:
        given.mark_equivalent("0 and -1 both mean never", "trainer.eval_interval")
        return
    given.one_file("env.eval_data", "data.val_data")
    given.rename(settings.EVAL_RENAMES)
    if dialect.is_legacy or not any(name.startswith("generator.eval_sampling_params.") for name in given.given):
        given.defaults[_EVAL_LENGTH] = given.text(_LENGTH)
    given.mark_changed("an evaluation has the same limit as training", _EVAL_LENGTH)
    given.mark_equivalent("rlrun also evaluates before training", "trainer.eval_before_train")


def _intervals(given: ImportState) -> None:
    steps, epochs = "trainer.max_training_steps", "trainer.epochs"
    if steps in given:
        given.derive("run.steps", lambda: given[steps])
        given.length_by_steps(steps, epochs)
    else:
        given.derive("run.epochs", lambda: given[epochs])
    interval = "trainer.ckpt_interval"
    given.derive("run.save_every", lambda: None if given[interval] == settings.RARELY else given.positive(interval))
    given.derive("run.keep_checkpoints", lambda: given.positive("trainer.max_ckpts_to_keep"))
    given.mark_equivalent("rlrun saves once, at the end", interval)
    given.mark_equivalent("rlrun removes the older checkpoints itself", "trainer.max_ckpts_to_keep")
    given.resumes_itself("trainer.resume_mode", "trainer.resume_path")


READER = SkyRLReader()
