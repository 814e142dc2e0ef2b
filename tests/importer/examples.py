"""Launch scripts in the styles that users write."""

VERL = r"""#!/bin/bash
set -x
export VLLM_USE_V1=1
export PYTHONPATH=/code/puzzles:$PYTHONPATH
LR=${LR:-2e-6}
python3 -m verl.trainer.main_ppo \
    algorithm.adv_estimator=grpo algorithm.use_kl_in_reward=False \
    data.train_files=/data/puzzles/train.parquet \
    data.val_files="['/data/puzzles/test.parquet']" \
    data.train_batch_size=128 \
    data.max_prompt_length=1024 \
    data.max_response_length=$((2 * 1024)) \
    data.filter_overlong_prompts=True \
    actor_rollout_ref.model.path=Qwen/Qwen3-4B \
    actor_rollout_ref.actor.optim.lr=$LR \
    actor_rollout_ref.actor.ppo_mini_batch_size=32 \
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2 \
    actor_rollout_ref.actor.use_kl_loss=True \
    actor_rollout_ref.actor.kl_loss_coef=0.01 \
    actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.rollout.n=4 \
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=16 \
    actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=16 \
    actor_rollout_ref.ref.fsdp_config.param_offload=True \
    trainer.project_name='puzzles' \
    trainer.experiment_name='${trainer.project_name}-4b' \
    trainer.n_gpus_per_node=8 \
    trainer.save_freq=20 \
    trainer.test_freq=10 \
    trainer.total_epochs=3 "$@"
"""

SKYRL = r"""set -euo pipefail
: "${NUM_GPUS:=4}"
uv run --isolated --extra fsdp -m skyrl.train.entrypoints.main_base \
  data.train_data="['/data/sql/train.parquet']" \
  data.val_data="['/data/sql/dev.parquet', '/data/sql/hard.parquet']" \
  trainer.policy.model.path=Qwen/Qwen2.5-1.5B-Instruct \
  trainer.policy.model.lora.rank=16 \
  trainer.policy.optimizer_config.num_warmup_steps=8 \
  trainer.placement.colocate_all=false \
  trainer.placement.policy_num_gpus_per_node=$NUM_GPUS \
  trainer.placement.ref_num_gpus_per_node=$NUM_GPUS \
  generator.inference_engine.num_engines=$((NUM_GPUS / 2)) \
  generator.inference_engine.tensor_parallel_size=2 \
  trainer.train_batch_size=64 \
  trainer.policy_mini_batch_size=16 \
  generator.max_turns=3 \
  generator.max_input_length=4096 \
  generator.sampling_params.stop='["</sql>", "a: b"]' \
  environment.env_class=text2sql \
  trainer.logger=console \
  trainer.epochs=2 $@
"""

SLIME_MODEL = """MODEL_ARGS=(
  --swiglu --num-layers 28 --hidden-size 1024 --ffn-hidden-size 3072
  --num-attention-heads 16 --group-query-attention --num-query-groups 8 --kv-channels 128
  --position-embedding-type rope --disable-bias-linear --normalization "RMSNorm" --qk-layernorm
  --norm-epsilon 1e-6 --rotary-base "${ROPE_BASE:-1000000}" --vocab-size 151936
)
"""

SLIME = r"""#!/bin/bash
pkill -9 sglang; ray stop --force
HERE="$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" &>/dev/null && pwd)"
source "$HERE/models/small.sh"
ROLLOUT_ARGS=(
   --prompt-data /data/math.jsonl
   --input-key question --label-key answer
   --rm-type math
   # --apply-chat-template
   --num-rollout 300 --rollout-batch-size 32 --n-samples-per-prompt 8 --global-batch-size 64
   --rollout-max-response-len 4096 --rollout-temperature 0.8
)
if [ "${USE_KL:-1}" = 1 ]; then ROLLOUT_ARGS+=(--use-kl-loss --kl-loss-coef 0.02); fi
ray start --head --num-gpus 4
ray job submit --address="http://127.0.0.1:8265" \
   --runtime-env-json="{\"env_vars\": {\"PYTHONPATH\": \"/opt/Megatron-LM\", \"NCCL_NVLS_ENABLE\": \"0\"}}" \
   -- python3 train.py --actor-num-gpus-per-node 4 --colocate ${MODEL_ARGS[@]} "${ROLLOUT_ARGS[@]}" \
   --hf-checkpoint /models/small --ref-load /models/small_torch_dist --save /runs/a --load /runs/a --save-interval 50 \
   --lr 3e-6 --lr-warmup-iters 20 --attention-dropout 0.0 --hidden-dropout 0.0 "$@" 2>&1 | tee run.log
"""

MEGATRON = r"""#!/bin/bash
NODES_REQUIRED=${NODES_REQUIRED:-1}
source $(dirname ${BASH_SOURCE[0]})/common.sh
case "$(basename "$ENV_CONFIG")" in
  gsm8k.yaml) GROUP=8 ;;
  *) GROUP=4 ;;
esac
ENV_DEPENDENT="--grpo-group-size $GROUP --grpo-prompts-per-step 16 --global-batch-size 32 --micro-batch-size 1 \
  --langrl-env-config $ENV_CONFIG"
MODEL_OPTIONS="\
  --seq-length 4096 \
  --inference-max-seq-length 4096 \
  --pretrained-checkpoint $CHECKPOINT \
  --tokenizer-model Qwen/Qwen3-0.6B \
  --num-layers 28 --hidden-size 1024 --ffn-hidden-size 3072 --num-attention-heads 16 \
  --position-embedding-type rope --normalization RMSNorm --swiglu --disable-bias-linear \
  --seq-length 2048 \
  --train-iters 400 \
  --lr 1e-6 \
  --model-temperature 0.7 \
  "
"""
