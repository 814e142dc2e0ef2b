"""A key's properties come from the marks on its field, and a key without marks fails closed."""

from typing import Annotated

import pytest

from rlrun.config import keys
from rlrun.config.replay import is_site_key
from rlrun.config.schema import Env, Run
from rlrun.config.types import Mark, Section
from rlrun.plan.identity import DECIDING_KEYS

ID_KEYS = {
    "algorithm": (
        "baseline clamp_eps_lower clamp_eps_upper dual_clip dynamic_sampling entropy_bonus group_size kl_beta "
        "kl_estimator kl_reward_beta loss_aggregation loss_divisor minibatches normalize_by_std overlong_fraction "
        "overlong_penalty passes policy_loss prompts_per_step tis_cap"
    ),
    "backend": "engine entrypoint name version",
    "env": "failed_reward reward shuffle",
    "hardware": "gpus_per_node nodes reserved_gpus",
    "model.architecture": (
        "attention_heads context_tokens expert_ffn_hidden_size experts experts_per_token family ffn_hidden_size "
        "head_dim hidden_size kv_heads layer_pattern layers llama3_rope_factor mamba_state_dim norm_eps rope_base "
        "rope_fraction tied_embeddings undescribed vocab_size"
    ),
    "model": "from_scratch megatron_checkpoint name path tokenizer",
    "model.lora": "alpha rank",
    "model.parallel": "context expert pipeline tensor",
    "optim": "adam_beta1 adam_beta2 adam_eps grad_clip lr micro_batch_size offload schedule warmup_steps weight_decay",
    "rollout": (
        "asynchronous engine engine_gpus eval_samples eval_temperature eval_top_p max_prompt_tokens "
        "max_response_tokens max_total_tokens max_turns partial separate_gpus temperature top_p "
        "chat_template_kwargs stop thinking top_k"
    ),
    "run": "init_from seed",
}


class Critic(Section):
    lr: float = 1e-5


class LargerEnv(Env):
    images: int = 0


class LargerRun(Run):
    env: LargerEnv
    critic: Critic = Critic()
    dashboard: Annotated[Critic, Mark.BOOKKEEPING] = Critic()


@pytest.mark.parametrize("opt_out", [Mark.NO_ID, Mark.NO_CELL, Mark.NO_MATHS])
def test_new_keys_are_in_the_id_the_vocabulary_and_the_maths_unless_marked(opt_out):
    assert {*keys.unmarked(opt_out, LargerRun)} - {*keys.unmarked(opt_out)} == {"env.images", "critic.lr"}


def test_the_keys_in_the_id():
    """Adding a key here is safe. Removing one, or adding one that exists already, changes the ids of stored runs."""
    assert {*DECIDING_KEYS} == {f"{section}.{name}" for section, names in ID_KEYS.items() for name in names.split()}


def test_a_mark_on_a_section_covers_any_key_below_it():
    assert all(map(is_site_key, ["launcher.time", "launcher.sbatch.gres", "wandb.tags", "backend.container_runtime"]))
    assert not any(map(is_site_key, ["launcher", "backend.variables.X", "run.seed"]))
