"""The Run that a resolved config amounts to, read as each release's source reads it."""

import math

from rlrun.backends.native.version import numbers

ACTOR, MODEL, REF, ROLLOUT = (f"actor_rollout_ref.{role}" for role in ("actor", "model", "ref", "rollout"))
BASELINES = {"grpo": "group_mean", "rloo": "leave_one_out", "reinforce_plus_plus": "batch_mean", "gae": "critic"}


def assert_as_intended(planned, found):
    run, rollout, release = planned.run, planned.run.rollout, tuple(numbers(planned.run.backend.version))
    values = _algorithm(found, release) | _sampling(found, release) | _training(found, release)
    assert values == {key: run.value(key) for key in values}, planned.overrides
    longest = rollout.max_prompt_tokens + rollout.max_response_tokens * rollout.max_turns
    longest = min(longest, rollout.max_total_tokens or longest)
    assert found[f"{ROLLOUT}.prompt_length"] + found[f"{ROLLOUT}.response_length"] == longest
    if found[f"{ROLLOUT}.log_prob_use_dynamic_bsz"]:
        budget = found[f"{ROLLOUT}.log_prob_max_token_len_per_gpu"]
        assert budget * run.model.parallel.context >= longest
        assert run.optim.micro_batch_tokens in (None, budget)
    if run.algorithm.baseline == "critic":
        assert found["critic.model.path"] == found[f"{MODEL}.path"]
    assert found[f"{ROLLOUT}.name"] == (rollout.engine or "vllm")
    assert found[f"{ROLLOUT}.gpu_memory_utilization"] == (rollout.engine_memory_fraction or 0.5)
    assert found["trainer.total_epochs"] == (run.run.epochs or run.run.steps)
    assert found["trainer.save_freq"] >= 1
    assert run.run.save_every in (None, found["trainer.save_freq"])
    assert found["trainer.default_local_dir"] == str(planned.directory / "checkpoints")
    loggers = ["console"] if release < (0, 6) else ["console", "file"]
    assert (found["trainer.resume_mode"], found["trainer.logger"]) == ("auto", loggers)


def _algorithm(found, release):
    is_old, estimator = release < (0, 4), found["algorithm.adv_estimator"]
    in_loss = found[f"{ACTOR}.use_kl_loss"]
    in_reward = not in_loss if is_old else found["algorithm.use_kl_in_reward"]
    reward = "reward" if release >= (0, 7, 1) else "reward_model"
    manager = "reward.reward_manager.name" if release >= (0, 7, 1) else "reward_model.reward_manager"
    is_dapo, buffer = found[manager] == "dapo", f"{reward}.reward_kwargs.overlong_buffer_cfg"
    values = {
        "algorithm.prompts_per_step": found["data.train_batch_size"],
        "algorithm.group_size": found[f"{ROLLOUT}.n"],
        "algorithm.minibatches": found["data.train_batch_size"] / found[f"{ACTOR}.ppo_mini_batch_size"],
        "algorithm.passes": found[f"{ACTOR}.ppo_epochs"],
        "algorithm.policy_loss": "ppo" if is_old else found[f"{ACTOR}.policy_loss.loss_mode"].replace("vanilla", "ppo"),
        "algorithm.clamp_eps_lower": found[f"{ACTOR}.clip_ratio" + ("" if is_old else "_low")],
        "algorithm.clamp_eps_upper": found[f"{ACTOR}.clip_ratio" + ("" if is_old else "_high")],
        "algorithm.kl_beta": in_loss * found[f"{ACTOR}.kl_loss_coef"],
        "algorithm.kl_reward_beta": in_reward * found["algorithm.kl_ctrl.kl_coef"],
        "algorithm.entropy_bonus": found[f"{ACTOR}.entropy_coeff"],
        "algorithm.baseline": BASELINES[estimator],
        "algorithm.normalize_by_std": estimator != "rloo"
        and (estimator != "grpo" or is_old or found["algorithm.norm_adv_by_std_in_grpo"]),
        "algorithm.dynamic_sampling": release >= (0, 9) and found["algorithm.filter_groups.enable"],
        "overlong_buffer_tokens": is_dapo and found[f"{buffer}.len"],
    }
    mode = "token-mean" if is_old else found[f"{ACTOR}.loss_agg_mode"]
    aggregations = {"token-mean": "token_mean", "seq-mean-token-mean": "sequence_mean"}
    values["algorithm.loss_aggregation"] = aggregations.get(mode, "constant")
    if mode not in aggregations:
        divisor = found.get(f"{ACTOR}.loss_scale_factor") or found["data.max_response_length"]
        values["algorithm.loss_divisor"] = 1 if mode == "seq-mean-token-sum" else divisor
    if values["algorithm.policy_loss"] == "ppo":
        cap = math.inf if is_old else found[f"{ACTOR}.clip_ratio_c"]
        values["algorithm.dual_clip"] = None if cap == math.inf else cap
    if values["algorithm.kl_beta"]:
        values["algorithm.kl_estimator"] = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}[found[f"{ACTOR}.kl_loss_type"]]
    if is_dapo:
        values["algorithm.overlong_penalty"] = found[f"{buffer}.penalty_factor"]
    return values


def _sampling(found, release):
    mode, evaluation = found.get("trainer.v1.trainer_mode", "sync"), f"{ROLLOUT}.val_kwargs"
    has_loop = release >= (0, 7)
    samples = has_loop or found.get(f"{evaluation}.do_sample", False)
    has_turns = has_loop or found.get(f"{ROLLOUT}.multi_turn.enable")
    assert release < (0, 3) or found["data.filter_overlong_prompts"]
    return {
        "rollout.temperature": found[f"{ROLLOUT}.temperature"],
        "rollout.top_p": found[f"{ROLLOUT}.top_p"],
        "rollout.eval_temperature": found[f"{evaluation}.temperature"] if samples else 0,
        "rollout.eval_top_p": found.get(f"{evaluation}.top_p", 1),
        "rollout.eval_samples": found.get(f"{evaluation}.n", 1),
        "rollout.max_prompt_tokens": found[f"{ROLLOUT}.prompt_length"],
        "rollout.max_turns": found[f"{ROLLOUT}.multi_turn.max_assistant_turns"] if has_turns else 1,
        "rollout.engine_gpus": found[f"{ROLLOUT}.tensor_model_parallel_size"],
        "rollout.separate_gpus": found.get(f"{ROLLOUT}.nnodes", 0) * found.get(f"{ROLLOUT}.n_gpus_per_node", 0),
        "rollout.asynchronous": mode != "sync",
        "rollout.partial": mode != "sync",
    }


def _training(found, release):
    on_megatron, total = found[f"{ACTOR}.strategy"] == "megatron", found["trainer.total_training_steps"]
    engine = f"{ACTOR}.megatron" if on_megatron else f"{ACTOR}.fsdp_config"
    is_separate = found.get("trainer.v1.trainer_mode") == "separate_async"
    ticks = found["trainer.v1.separate_async.parameter_sync_step"] if is_separate else 1
    clip = found[f"{ACTOR}.optim.clip_grad" if on_megatron or release >= (0, 8) else f"{ACTOR}.grad_clip"]
    warmup = found.get(f"{ACTOR}.optim.lr_warmup_steps", -1)
    if warmup < 0:
        warmup = int(found[f"{ACTOR}.optim.lr_warmup_steps_ratio"] * (total or 0))
    is_dynamic = found[f"{ACTOR}.use_dynamic_bsz"]
    values = {
        "optim.lr": found[f"{ACTOR}.optim.lr"],
        "optim.warmup_steps": warmup / ticks,
        "optim.weight_decay": found.get(f"{ACTOR}.optim.weight_decay", 0.01),
        "optim.grad_clip": None if clip == (0 if on_megatron else math.inf) else clip,
        "optim.micro_batch_size": None if is_dynamic else found[f"{ACTOR}.ppo_micro_batch_size_per_gpu"],
        "optim.offload": found[f"{engine}.optimizer_offload"],
        "model.lora.rank": found.get(f"{MODEL}.lora.rank" if on_megatron else f"{MODEL}.lora_rank", 0),
        "model.tokenizer": found.get(f"{MODEL}.tokenizer_path"),
        "training_engine": found[f"{ACTOR}.strategy"],
        "training_gpus": found["trainer.nnodes"] * found["trainer.n_gpus_per_node"],
        "env.shuffle": found["data.shuffle"],
        "run.steps": total and total - (release < (0, 3)),  # It returned as soon as it had counted up to the total.
        "run.eval_every": max(found["trainer.test_freq"], 0) or None,
    }
    if release >= (0, 3):
        values["run.keep_checkpoints"] = found["trainer.max_actor_ckpt_to_keep"]
    if values["model.lora.rank"]:
        values["model.lora.alpha"] = found[f"{MODEL}.lora.alpha" if on_megatron else f"{MODEL}.lora_alpha"]
    if values["env.shuffle"]:
        values["run.seed"] = found.get("data.seed", 1)
    return values | (_megatron(found) if on_megatron else _fsdp(found, release))


def _megatron(found):
    sizes = {"tensor": "tensor_model", "pipeline": "pipeline_model", "context": "context", "expert": "expert_model"}
    adam = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_eps": 1e-8}
    passed_on = f"{ACTOR}.optim.override_optimizer_config"
    if found[f"{ACTOR}.use_kl_loss"] or found["algorithm.use_kl_in_reward"]:
        for name in sizes.values():
            assert found[f"{REF}.megatron.{name}_parallel_size"] == found[f"{ACTOR}.megatron.{name}_parallel_size"]
    return {
        **{f"model.parallel.{key}": found[f"{ACTOR}.megatron.{name}_parallel_size"] for key, name in sizes.items()},
        **{f"optim.{name}": found.get(f"{passed_on}.{name}", usual) for name, usual in adam.items()},
        "optim.schedule": found[f"{ACTOR}.optim.lr_decay_style"],
        "model.recompute": found[f"{ACTOR}.megatron.override_transformer_config.recompute_granularity"] == "full",
        "run.seed": found[f"{ACTOR}.megatron.seed"],
    }


def _fsdp(found, release):
    ulysses = "fsdp_config.ulysses_sequence_parallel_size" if release >= (0, 8) else "ulysses_sequence_parallel_size"
    assert found[f"{REF}.{ulysses}"] == found[f"{ACTOR}.{ulysses}"]
    beta1, beta2 = found.get(f"{ACTOR}.optim.betas", (0.9, 0.999))
    schedule = found[f"{ACTOR}.optim.{'lr_scheduler_type' if release >= (0, 6, 1) else 'warmup_style'}"]
    return {
        **dict.fromkeys(["model.parallel.tensor", "model.parallel.pipeline", "model.parallel.expert"], 1),
        "model.parallel.context": found[f"{ACTOR}.{ulysses}"],
        "optim.adam_beta1": beta1,
        "optim.adam_beta2": beta2,
        "optim.adam_eps": found.get(f"{ACTOR}.optim.override_optimizer_config.eps", 1e-8),
        "optim.schedule": schedule if release >= (0, 4) else "constant",
        "model.recompute": found[f"{MODEL}.enable_gradient_checkpointing"],
    }
