"""Keys that verl 0.9.1 has and accepts, but does not read: never, or not in this run."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rlrun.backends.verl import key_table, layout, native
from rlrun.backends.verl.settings import ACTOR, MODEL, REF, ROLLOUT
from rlrun.config.schema import Run
from rlrun.findings import Finding, warning

_NEVER = {
    f"{ROLLOUT}.do_sample": "rollout.temperature decides how it samples",
    f"{ROLLOUT}.over_sample_rate": "it finishes every request",
    f"{REF}.fsdp_config.param_offload": "it always offloads the reference model",
    "data.truncation": "rlrun has it leave out the prompts over rollout.max_prompt_tokens",
    "data.return_raw_input_ids": "its agent loop tokenizes the prompts",
    "algorithm.gamma": "a group's baseline has no discount",
    "algorithm.lam": "a group's baseline has no discount",
}
"""In verl/trainer/ppo/v1 and all that it calls, each of these is at most stored."""
_NOT_BY_V1 = {
    "trainer.balance_batch": "its V1 trainer always balances a batch",
    "algorithm.filter_groups.max_num_gen_batches": "its V1 trainer draws prompts until the batch is full",
    "transfer_queue.enable": "its V1 trainer always uses the queue",
}
_OVERWRITTEN = {
    f"{ACTOR}.fsdp_config.strategy": f"{ACTOR}.strategy",
    f"{ACTOR}.use_remove_padding": f"{MODEL}.use_remove_padding",
}
"""verl/workers/config/actor.py, FSDPActorConfig.__post_init__, and verl/workers/engine_workers.py, init_model."""


def check(run: Run) -> Iterator[Finding]:
    if layout.is_legacy(run) or run.backend.entrypoint:
        return
    never = _NEVER | (_NOT_BY_V1 if run.native_args.get("trainer.use_v1", True) else {})
    conditions = list(_conditions(run))
    for name in filter(key_table.of(run).has, run.native_args):
        key, removal = native.key(name), native.removal(name)
        reason = "the run has no critic" if name.startswith("critic.") and name != "critic.enable" else never.get(name)
        if reason := reason or _of_the_other_engine(run, name):
            yield warning("ignored-key", f"verl does not read {key}: {reason}. Use {removal}.", key)
        elif (read := _OVERWRITTEN.get(name)) and run.native_args.get(read) != run.native_args[name]:
            fix = f"{removal} {native.setting(read, run.native_args[name])}"
            yield warning("ignored-key", f"verl overwrites {key} with {read}. Use {fix}.", key)
        elif found := next((found for pattern, *found in conditions if re.search(pattern, name)), None):
            yield warning("no-effect", f"{key} has no effect {found[0]}. Use {found[1]}, or {removal}.", key)


def _of_the_other_engine(run: Run, name: str) -> str | None:
    """verl/workers/engine/fsdp/transformer_impl.py reads `model.lora_*`, and its Megatron twin `model.lora.*`."""
    if layout.on_megatron(run):
        is_fsdps = name in (f"{MODEL}.{leaf}" for leaf in ("lora_alpha", "target_modules", "exclude_modules"))
        return f"the Megatron engine's adapters are set under {MODEL}.lora" if is_fsdps else None
    is_megatrons = name.startswith(f"{MODEL}.lora.") and name != f"{MODEL}.lora.merge"
    return f"the FSDP engine's adapters are set directly under {MODEL}" if is_megatrons else None


def _conditions(run: Run) -> Iterator[tuple[str, str, str]]:
    """A pattern of the keys that this run leaves idle, the cause, and the overrides that make them matter."""
    given = run.native_args
    if not run.model.lora.rank and f"{MODEL}.lora_adapter_path" not in given:
        yield rf"^{MODEL}\.(lora\.|(target|exclude)_modules)", "without adapters", "model.lora.rank=32"
    if run.optim.schedule == "constant":
        yield r"\.optim\.(min_lr|num_cycles|lr_decay_steps)", "under a constant schedule", "optim.schedule=cosine"
    if not run.algorithm.uses_reference:
        yield rf"^{REF}\.", "without a reference model", "algorithm.kl_beta=0.001"
    if run.optim.micro_batch_size:
        yield r"log_prob_max_token_len", "while a forward pass is sized in samples", "optim.micro_batch_size=null"
    if not run.algorithm.dynamic_sampling:
        yield r"^algorithm\.filter_groups\.", "without dynamic sampling", "algorithm.dynamic_sampling=true"
    if run.rollout.max_turns == 1 and not any(
        name.startswith(f"{ROLLOUT}.agent.") and "loop" in name for name in given
    ):
        yield r"\.multi_turn\.(tool_config|function_tool)_path", "in a single turn", "rollout.max_turns=4"
    if not given.get(switch := f"{ACTOR}.fsdp_config.full_determinism"):
        yield rf"^{ACTOR}\.fsdp_config\.seed$", "without full determinism", native.setting(switch, True)
    if given.get(f"{ACTOR}.strategy", "fsdp") == "fsdp":
        yield r"\.fsdp_config\.offload_policy$", "on FSDP 1", native.setting(f"{ACTOR}.strategy", "fsdp2")
    if given.get(manager := "reward.reward_manager.name", "naive") == "naive" and not run.overlong_buffer_tokens:
        yield r"^reward\.reward_kwargs\.(overlong|max_resp)", "under the naive manager", native.setting(manager, "dapo")
    other = "sglang" if layout.inference_engine(run) == "vllm" else "vllm"
    yield rf"^{ROLLOUT}\.engine_kwargs\.{other}\.", f"on {layout.inference_engine(run)}", f"rollout.engine={other}"
