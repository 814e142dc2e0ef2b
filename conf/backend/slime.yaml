# @package _global_
# slime: train.py of a checkout, with Megatron and SGLang.
site:
  megatron_checkout: ???  # A clone of Megatron-LM, at slime's pinned commit and with its patch.

backend:
  name: slime
  version: "0.3.1"
  variables:
    PYTHONPATH: ${site.megatron_checkout}  # The slime checkout is put before it.
    PYTHONUNBUFFERED: 1
    CUDA_DEVICE_MAX_CONNECTIONS: 1  # Megatron insists on it with tensor or context parallelism.

native:
  slime:
    # Each row is {"prompt": text or messages, "label": the answer}.
    input-key: prompt
    label-key: label
    apply-chat-template: true

    # Megatron's default is 0.1, which would make the ratio to the sampling policy noise.
    attention-dropout: 0.0
    hidden-dropout: 0.0

    # slime's defaults, written out because they decide the maths.
    optimizer: adam
    min-lr: 0.0
    rollout-top-k: -1

    # Precision and kernels
    accumulate-allreduce-grads-in-fp32: true
    attention-softmax-in-fp32: true
    attention-backend: flash
