"""verl's advantages and loss as a Run's `algorithm`."""

from __future__ import annotations

from rlrun.backends.importing import ImportState
from rlrun.backends.verl import settings
from rlrun.backends.verl.settings import ACTOR
from rlrun.findings import warning

_CORRECTION = "algorithm.rollout_correction.rollout_is"


def advantages(given: ImportState, *, is_legacy: bool) -> None:
    given.derive("algorithm.baseline", lambda: given.key_for(settings.ESTIMATORS, "algorithm.adv_estimator"))
    is_rloo = given.values.get("algorithm.baseline") == "leave_one_out"
    given.derive("algorithm.normalize_by_std", lambda: not is_rloo and given["algorithm.norm_adv_by_std_in_grpo"])
    switch, beta = "algorithm.use_kl_in_reward", "algorithm.kl_ctrl.kl_coef"
    given.derive("algorithm.kl_reward_beta", lambda: given[beta] if given[switch] else 0.0)
    if given.text(beta) == 0:
        given.mark_equivalent("a coefficient of 0 turns it off", switch)
    if beta in given and given.text(beta) and switch not in given and given.text(f"{ACTOR}.use_kl_loss") is False:
        message = (
            f"The script sets {beta} without {switch}, so this verl ignores it. Up to 0.3.0, verl took that KL off "
            f"the reward. If the script is that old, add algorithm.kl_reward_beta={given.text(beta)}."
        )
        given.findings.append(warning("older-script", message, "algorithm.kl_reward_beta"))
    if not is_legacy:
        given.derive("algorithm.dynamic_sampling", lambda: given["algorithm.filter_groups.enable"])


def loss(given: ImportState, *, is_legacy: bool) -> None:
    given.derive("algorithm.policy_loss", lambda: given.key_for(settings.LOSSES, f"{ACTOR}.policy_loss.loss_mode"))
    is_ppo = given.values.get("algorithm.policy_loss", "ppo") == "ppo"
    given.derive("algorithm.dual_clip", lambda: given.positive(f"{ACTOR}.clip_ratio_c") if is_ppo else None)
    both = f"{ACTOR}.clip_ratio"
    given.mark_equivalent("verl's config has clip_ratio_low and clip_ratio_high, which replace it", both)
    if given.text(both) not in (0.2, given.text(f"{both}_low"), given.text(f"{both}_high")):
        message = (
            f"{both} does nothing, as clip_ratio_low and clip_ratio_high have defaults of their own. If it is meant, "
            f"add algorithm.clamp_eps_lower={given.text(both)} algorithm.clamp_eps_upper={given.text(both)}."
        )
        given.findings.append(warning("ignored-key", message, "algorithm.clamp_eps_lower"))

    switch, beta, kind = (f"{ACTOR}.{name}" for name in ("use_kl_loss", "kl_loss_coef", "kl_loss_type"))
    given.derive("algorithm.kl_beta", lambda: given[beta] if given[switch] else 0.0)
    if given.text(beta) == 0:
        given.mark_equivalent(
            "with a coefficient of 0, the reference model is not loaded and its KL not logged", switch
        )
    if given.values.get("algorithm.kl_beta") != 0:
        names = {native: own for own, native in settings.KL_TYPES.items()}
        given.derive(
            "algorithm.kl_estimator", lambda: given[kind] if given[kind] in settings.KL_TYPES else names[given[kind]]
        )
        if given.text(kind) in settings.KL_TYPES:
            given.mark_equivalent("verl has two names for this estimator", kind)

    mode, scale = f"{ACTOR}.loss_agg_mode", f"{ACTOR}.loss_scale_factor"
    is_sum = given.text(mode) == "seq-mean-token-sum"
    given.derive(
        "algorithm.loss_aggregation", lambda: "constant" if is_sum else given.key_for(settings.AGGREGATIONS, mode)
    )
    if given.values.get("algorithm.loss_aggregation") == "constant":
        given.defaults[scale] = given.text("data.max_response_length")
        given.derive("algorithm.loss_divisor", lambda: 1 if is_sum else given[scale])
    if not is_legacy and given.text(_CORRECTION):
        given.derive("algorithm.tis_cap", lambda: {"token": given[f"{_CORRECTION}_threshold"]}[given[_CORRECTION]])


def overlong_penalty(given: ImportState, *, is_legacy: bool) -> None:
    section, manager = ("reward_model", "reward_manager") if is_legacy else ("reward", "reward_manager.name")
    buffer, limit = f"{section}.reward_kwargs.overlong_buffer_cfg", f"{section}.reward_kwargs.max_resp_len"
    is_on = given.text(f"{section}.{manager}") == "dapo" and given.text(f"{buffer}.enable") is True
    is_plain = (
        given.text(limit) == given.text("data.max_response_length") and given.values.get("rollout.max_turns") == 1
    )
    if is_on and is_plain and given.text(f"{buffer}.penalty_factor"):
        given.derive("algorithm.overlong_fraction", lambda: given[f"{buffer}.len"] / given[limit])
        given.derive("algorithm.overlong_penalty", lambda: given[f"{buffer}.penalty_factor"])
        given.mark_equivalent("it only logs", f"{buffer}.log")
