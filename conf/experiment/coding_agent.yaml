# @package _global_
# A 27B Qwen as a coding agent in sandboxes, with slime: three nodes train while three generate.
#
# It is written for a slime newer than 0.3.1, whose flags rlrun cannot check. See docs/slime.md.
defaults:
  - override /model: qwen3_27b
  - override /env: native
  - override /hardware: 6x8h100
  - override /backend: slime

site:
  coding_agent_data: ???  # The folder with train-mixed.jsonl and images.json.
  sandbox_cluster: ???  # The file that lists the sandbox nodes.
  network_interface: ???  # The one between the nodes, such as eth0.

model:
  recompute: true
  parallel:
    tensor: 4
    pipeline: 3
    context: 2

algorithm:
  prompts_per_step: 8
  group_size: 8
  minibatches: 1
  loss_aggregation: sequence_mean
  dynamic_sampling: true
  tis_cap: 2.0

rollout:
  top_p: 0.95
  max_prompt_tokens: null
  max_response_tokens: 8192
  max_total_tokens: 131072
  separate_gpus: 24
  engine_gpus: 2
  engine_memory_fraction: 0.8
  asynchronous: true
  partial: true

optim:
  lr: 1.0e-6
  weight_decay: 0.1
  adam_beta2: 0.98
  micro_batch_tokens: 32768
  offload: true

run:
  steps: 200
  seed: 1234
  eval_every: null
  save_every: null

env:
  name: coding_agent
  train_data: ${site.coding_agent_data}/train-mixed.jsonl
  variables:
    SWE_AGENT: claude_code  # For rows that name none.
    SWE_TRAIN_PROTOCOL: scaleswe
    SWE_CC_PROMPT: >-
      Your task is described in PROBLEM_STATEMENT.md, in the working directory. Solve it by changing the source code,
      and leave the tests and that file as they are. Keep .harness out of your searches: it holds the logs of this very
      run. Once the fix is in, run the tests that cover it, sum up your change in one line, and stop. Make no commit.
    SWE_AGENT_TIME_BUDGET_SEC: 3600
    SWE_EVAL_TIMEOUT_SEC: 600
    SWE_ROLLOUT_GUARD_SEC: 7200
    SWE_SANDBOX_PROVIDER: sunabako
    SUNABAKO_MEMORY_MB: 8192
    SUNABAKO_PIDS_MAX: 1024
    SUNABAKO_ALLOW_TEST_MEMORY: 0
    SLIME_FORK_MERGE_MAX_RESPONSE_TOKENS: 0
    SLIME_AGENT_CC_MAX_COMPACTIONS: 2
    SLIME_AGENT_CC_COMPACT_PCT: 70
    SLIME_AGENT_CC_EXTRA_ARGS: --tools Bash,Read,Edit,Write,Glob,Grep --disable-slash-commands
    SLIME_AGENT_CC_EXTRA_ENVS: >-
      {"MAX_THINKING_TOKENS": "4096",
      "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "${rollout.max_response_tokens}",
      "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "${rollout.max_total_tokens}",
      "CLAUDE_AUTOCOMPACT_PCT_OVERRIDE": "${env.variables.SLIME_AGENT_CC_COMPACT_PCT}"}
    SLIME_AGENT_CODEX_MAX_COMPACTIONS: 2
    SLIME_AGENT_CODEX_CONTEXT_WINDOW: ${rollout.max_total_tokens}
    SLIME_AGENT_CODEX_COMPACT_TOKEN_LIMIT: ${rlrun.percent:70,${rollout.max_total_tokens}}

backend:
  version: unverified
  variables:
    OMP_NUM_THREADS: 1
    OPENBLAS_NUM_THREADS: 1
    MKL_NUM_THREADS: 1
    NUMEXPR_NUM_THREADS: 1
    GOMAXPROCS: 2
    GLOO_SOCKET_IFNAME: ${site.network_interface}
    NCCL_SOCKET_IFNAME: ${site.network_interface}
    TP_SOCKET_IFNAME: ${site.network_interface}
    ADAPTER_BIND_HOST: 0.0.0.0
    ADAPTER_PUBLIC_HOST: auto
    ADAPTER_PORT: 0  # Any free one, as several workers share a node.
    SUNABAKO_CLUSTER: ${site.sandbox_cluster}
    SUNABAKO_IMAGES: ${site.coding_agent_data}/images.json
    SUNABAKO_ARTIFACTS: ${run.dir}/sandboxes
    SUNABAKO_DEFER_ROOTFS_DELETE: 1
    SWE_BOOT_CONCURRENCY: 0
    SWE_TRACE_DIR: ${run.dir}/traces

native:
  slime:
    # The agent
    custom-generate-function-path: examples.coding_agent_rl.generate.generate
    metadata-key: metadata
    apply-chat-template: null  # The generator applies it, at each turn.
    apply-chat-template-kwargs: '{"reasoning_effort":"medium"}'
    rollout-stop-token-ids: [248046, 248044]
    rollout-seed: 42
    sglang-context-length: ${rollout.max_total_tokens}
    sglang-tool-call-parser: qwen3_coder
    sglang-reasoning-parser: qwen3

    # Learning from old samples. Score centering replaces the clamped loss, so the clamp eps has no effect.
    use-score-centering: true
    fully-async-group-prefetch-factor: 2
    flush-cache-interval: 3

    # An optimiser without moments, which so has none to save or load.
    use-stateless-adam: true
    no-save-optim: true
    no-load-optim: true

    # Training memory and speed
    decoder-first-pipeline-num-layers: 22
    decoder-last-pipeline-num-layers: 20
    qwen-gdn-implementation: megatron
    log-probs-chunk-size: 1024
    balance-data: true
    use-distributed-optimizer: true
    optimizer-offload-fraction: 1
    overlap-cpu-optimizer-d2h-h2d: true

    # Generation memory and speed
    router-policy: consistent_hashing
    sglang-server-concurrency: 14
    sglang-enable-hierarchical-cache: true
    sglang-hicache-ratio: 2
    sglang-hicache-mem-layout: page_first_direct
    sglang-hicache-io-backend: direct
    sglang-speculative-algorithm: EAGLE
    sglang-speculative-num-steps: 3
    sglang-speculative-eagle-topk: 1
    sglang-speculative-num-draft-tokens: 4
    sglang-mamba-radix-cache-strategy: extra_buffer
    sglang-mamba-full-memory-ratio: 0.5

    # The queue of finished samples
    rollout-data-transport: straw
    rollout-data-dir: ${run.dir}/rollout_data
    rollout-queue-online-gc: true
    rollout-storage-profile: local

from_env:
  # Paths
  HF_CHECKPOINT: model.path
  LOAD_CHECKPOINT: model.megatron_checkpoint
  MEGATRON_DIR: site.megatron_checkout
  DATA_ROOT: site.coding_agent_data
  PROMPT_DATA: env.train_data
  RUN_ROOT: run.root
  LOG_ROOT: {read_as: nothing}  # Logs go to the run folder.

  # The cluster
  ACTOR_NUM_NODES: {key: hardware.nodes, read_as: layout}
  GPUS_PER_NODE: {key: hardware.gpus_per_node, read_as: layout}
  ROLLOUT_NUM_GPUS: {key: rollout.separate_gpus, read_as: layout}
  SOCKET_IFNAME: site.network_interface
  RAY_ADDRESS: backend.variables.RAY_ADDRESS
  RAY_DASHBOARD_ADDRESS: {key: launcher.address, read_as: text, also: [launcher=ray]}
  NCCL_IB_HCA: backend.variables.NCCL_IB_HCA
  NCCL_IB_GID_INDEX: backend.variables.NCCL_IB_GID_INDEX
  NCCL_NVLS_ENABLE: backend.variables.NCCL_NVLS_ENABLE
  GOMAXPROCS: backend.variables.GOMAXPROCS
  ADAPTER_PUBLIC_HOST: backend.variables.ADAPTER_PUBLIC_HOST
  ADAPTER_PORT: backend.variables.ADAPTER_PORT

  # Training
  NUM_ROLLOUT: run.steps
  SAVE_INTERVAL: {key: run.save_every, default: 0}
  ROLLOUT_BATCH_SIZE: algorithm.prompts_per_step
  SAMPLES_PER_PROMPT: algorithm.group_size
  TP_SIZE: model.parallel.tensor
  CP_SIZE: model.parallel.context
  MAX_TOKENS_PER_GPU: optim.micro_batch_tokens
  QWEN_GDN_IMPLEMENTATION: native.slime.qwen-gdn-implementation

  # Generation
  MAX_CONTEXT_LEN: rollout.max_total_tokens
  MAX_RESPONSE_LEN: rollout.max_response_tokens
  ROLLOUT_GPUS_PER_ENGINE: rollout.engine_gpus
  SGLANG_MEM_FRACTION: rollout.engine_memory_fraction
  SERVER_CONCURRENCY: native.slime.sglang-server-concurrency
  MAX_RUNNING_REQUESTS: native.slime.sglang-max-running-requests
  GROUP_PREFETCH_FACTOR: native.slime.fully-async-group-prefetch-factor
  FLUSH_CACHE_INTERVAL: native.slime.flush-cache-interval
  ROUTER_POLICY: native.slime.router-policy
  SPECULATIVE_STEPS: native.slime.sglang-speculative-num-steps
  SPECULATIVE_DRAFT_TOKENS: native.slime.sglang-speculative-num-draft-tokens
  HICACHE_RATIO: native.slime.sglang-hicache-ratio
  ENABLE_HICACHE:
    key: native.slime.sglang-enable-hierarchical-cache
    read_as: switch
    default: 1
    also:
      - ~native.slime.sglang-hicache-ratio
      - ~native.slime.sglang-hicache-mem-layout
      - ~native.slime.sglang-hicache-io-backend
  ROLLOUT_STORAGE_PROFILE: native.slime.rollout-storage-profile
  ROLLOUT_STORAGE_DECLARATION: {key: native.slime.rollout-storage-declaration, read_as: text}
  ROLLOUT_DATA_TRANSPORT:
    key: native.slime.rollout-data-transport
    default: straw
    also:
      - ~native.slime.rollout-data-dir
      - ~native.slime.rollout-queue-online-gc
      - ~native.slime.rollout-storage-profile

  # The agents
  SWE_AGENT: env.variables.SWE_AGENT
  SWE_CC_PROMPT: env.variables.SWE_CC_PROMPT
  SWE_AGENT_TIME_BUDGET_SEC: env.variables.SWE_AGENT_TIME_BUDGET_SEC
  SWE_EVAL_TIMEOUT_SEC: env.variables.SWE_EVAL_TIMEOUT_SEC
  SWE_ROLLOUT_GUARD_SEC: env.variables.SWE_ROLLOUT_GUARD_SEC
  SWE_TRACE_DIR: backend.variables.SWE_TRACE_DIR
  SLIME_FORK_MERGE_MAX_RESPONSE_TOKENS: env.variables.SLIME_FORK_MERGE_MAX_RESPONSE_TOKENS
  SLIME_AGENT_CC_MAX_COMPACTIONS: env.variables.SLIME_AGENT_CC_MAX_COMPACTIONS
  SLIME_AGENT_CC_COMPACT_PCT: env.variables.SLIME_AGENT_CC_COMPACT_PCT
  SLIME_AGENT_CC_EXTRA_ARGS: env.variables.SLIME_AGENT_CC_EXTRA_ARGS
  SLIME_AGENT_CC_EXTRA_ENVS: {key: env.variables.SLIME_AGENT_CC_EXTRA_ENVS, read_as: json_update}
  SLIME_AGENT_CODEX_MAX_COMPACTIONS: env.variables.SLIME_AGENT_CODEX_MAX_COMPACTIONS
  SLIME_AGENT_CODEX_CONTEXT_WINDOW: env.variables.SLIME_AGENT_CODEX_CONTEXT_WINDOW
  SLIME_AGENT_CODEX_COMPACT_TOKEN_LIMIT: env.variables.SLIME_AGENT_CODEX_COMPACT_TOKEN_LIMIT
  SLIME_AGENT_NODE_TARBALL: backend.variables.SLIME_AGENT_NODE_TARBALL
  SLIME_AGENT_CC_TARBALL: backend.variables.SLIME_AGENT_CC_TARBALL
  SLIME_AGENT_CC_NATIVE_TARBALL: backend.variables.SLIME_AGENT_CC_NATIVE_TARBALL
  SLIME_AGENT_CODEX_TARBALL: backend.variables.SLIME_AGENT_CODEX_TARBALL
  SLIME_AGENT_CODEX_NATIVE_TARBALL: backend.variables.SLIME_AGENT_CODEX_NATIVE_TARBALL

  # The sandboxes
  SUNABAKO_CLUSTER: site.sandbox_cluster
  SUNABAKO_IMAGES: backend.variables.SUNABAKO_IMAGES
  SUNABAKO_MEMORY_MB: env.variables.SUNABAKO_MEMORY_MB
  SUNABAKO_PIDS_MAX: env.variables.SUNABAKO_PIDS_MAX
  SUNABAKO_ALLOW_TEST_MEMORY: env.variables.SUNABAKO_ALLOW_TEST_MEMORY
  SUNABAKO_DEFER_ROOTFS_DELETE: backend.variables.SUNABAKO_DEFER_ROOTFS_DELETE
  SWE_BOOT_CONCURRENCY: backend.variables.SWE_BOOT_CONCURRENCY

  # W&B, which only a project turns on
  WANDB_PROJECT:
    key: native.slime.wandb-project
    read_as: text
    also:
      - native.slime.use-wandb=true
      - native.slime.wandb-group=qwen-agent-rl
      - native.slime.disable-wandb-random-suffix=true
      - native.slime.wandb-dir=${run.dir}
  WANDB_NAME: {key: native.slime.wandb-group, read_as: text}
  WANDB_ENTITY: {key: native.slime.wandb-team, read_as: text}
