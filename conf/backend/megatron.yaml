# @package _global_
# Megatron-RL: train_rl.py of a Megatron-LM checkout, under torchrun.
backend:
  name: megatron
  version: "0.21.0"
  variables:
    CUDA_DEVICE_MAX_CONNECTIONS: 1  # Megatron insists on it with tensor or context parallelism.
    NCCL_DEBUG: WARN
    NCCL_P2P_NET_CHUNKSIZE: 2097152
    NVTE_BWD_LAYERNORM_SM_MARGIN: 16
    NVTE_FWD_LAYERNORM_SM_MARGIN: 16
    UB_TIMEOUT: 720

run:
  seed: 1234  # Megatron refuses 0.
  keep_checkpoints: 1

native:
  megatron:
    # Megatron's default is 0.1, which would make the ratio to the sampling policy noise.
    attention-dropout: 0.0
    hidden-dropout: 0.0

    # The RL loop builds no data set, but the shared start-up code asks for one.
    mock-data: true
    no-mmap-bin-files: true
    no-create-attention-mask-in-dataloader: true

    # Precision and kernels
    bf16: true
    accumulate-allreduce-grads-in-fp32: true
    transformer-impl: transformer_engine
    te-rng-tracker: true
    attention-backend: flash
    cuda-graph-impl: local
    rl-persist-cuda-graphs: true

    # Distribution and memory
    use-distributed-optimizer: true
    sequence-parallel: true
    data-parallel-random-init: true
    distributed-timeout-minutes: 60
    empty-unused-memory-level: 2
    ckpt-format: torch_dist

    # Generation
    inference-dynamic-batching-buffer-size-gb: 20
    inference-dynamic-batching-num-cuda-graphs: 1
    inference-dynamic-batching-unified-memory-level: 1
    rl-prompts-per-eval: 32

    # Logging
    log-interval: 10
    log-progress: true
    log-params-norm: true
    log-num-zeros-in-grad: true
    log-throughput: true
    log-timers-to-tensorboard: true
    tensorboard-log-interval: 1
    timing-log-level: 1
    timing-log-option: minmax
    log-straggler: false  # It would listen on one fixed port, on every interface.
    disable-straggler-on-startup: true
    straggler-minmax-count: 16
