"""Native keys that SkyRL reads only under another setting, and that so do nothing in this run."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rlrun.backends.fixes import removal
from rlrun.backends.skyrl import combinations
from rlrun.backends.skyrl.conditions import NATIVE, Condition, Config, above, as_overrides, given, off, on, one_of
from rlrun.backends.skyrl.requirements import ASYNC, FSDP, LORA, MEGATRON
from rlrun.backends.skyrl.settings import ALGORITHM, CHAT_TEMPLATE
from rlrun.config.overrides import format_value
from rlrun.findings import Finding, warning

_KL_IN_REWARD = above("algorithm.kl_reward_beta", 0, 0.001)
_KL = (above("algorithm.kl_beta", 0, 0.001), _KL_IN_REWARD)

# Each pattern, with the conditions of which one must hold; the first makes the fix.
_READ_ONLY_IF: dict[str, tuple[Condition, ...]] = {
    r"trainer\.(critic\..+|critic_mini_batch_size|placement\.critic_.+)": (),
    rf"{ALGORITHM}\.(gamma|lambd|value_clip|value_head_prefix|(sapo|dppo|clip_cov|kl_cov)\..+)": (),
    r"trainer\.(ref\..+|update_ref_every_epoch)": _KL,
    r"trainer\.\w+\.megatron_config\..+": (MEGATRON,),
    r"trainer\.\w+\.fsdp_config\..+": (FSDP,),
    r"trainer\.policy\.model\.lora\..+": (LORA,),
    rf"{ALGORITHM}\.kl_ctrl\..+": (_KL_IN_REWARD,),
    rf"{ALGORITHM}\.kl_ctrl\.(kl_target|horizon)": (one_of(f"{ALGORITHM}.kl_ctrl.type", "adaptive"),),
    rf"{ALGORITHM}\.cispo\..+": (one_of("algorithm.policy_loss", "cispo"),),
    rf"{ALGORITHM}\.dynamic_sampling\.max_sample_batches": (on("algorithm.dynamic_sampling"),),
    rf"{ALGORITHM}\.dynamic_sampling\.min_replace_ratio": (),
    r"generator\.eval_sampling_params\..+": (above("run.eval_every", 0, 10), one_of("run.steps", 0)),
    r"trainer\.fully_async\.(max_staleness_steps|num_parallel_generation_workers|sample_full_batch)": (),
    # trainer.py, postprocess_generator_output, filters only where each sample has one number for a reward.
    rf"{ALGORITHM}\.zero_variance_filter": (on("generator.batched"), given(CHAT_TEMPLATE), ASYNC),
    # skyrl_gym_generator.py, generate_batched, returns before it is applied.
    r"generator\.zero_reward_on_non_stop": (off("generator.batched"),),
}


def check(config: Config) -> Iterator[Finding]:
    for name, value in config.native.items():
        known = config.table.find(name)
        if known and value == known.default:
            continue
        for pattern, conditions in _READ_ONLY_IF.items():
            if re.fullmatch(pattern, name) and not any(condition.holds(config) for condition in conditions):
                yield from _idle(config, name, conditions[0] if conditions else None)
                break


def _idle(config: Config, name: str, switch: Condition | None) -> Iterator[Finding]:
    key = NATIVE + name
    if switch is None:
        if not config.run.backend.entrypoint:
            message = f"SkyRL reads {key} only under an algorithm that rlrun never chooses. Use {removal(key)}."
            yield warning("ignored-key", message, key)
        return
    if native := switch.met(config):
        fix = as_overrides(combinations.settled(native, config) or {})
    else:
        fix = f"{switch.key}={format_value(switch.example)}"
    message = f"{key} has no effect without {switch.said(config)}. {f'Add {fix}, or' if fix else 'Use'} {removal(key)}."
    yield warning("no-effect", message, key, *switch.keys(config))
