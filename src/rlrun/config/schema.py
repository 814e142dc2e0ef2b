"""The typed run object.

A field's default is its neutral value. Run ids leave neutral values out, so a default must never
change: a new preference belongs in a preset.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Annotated, Any, Literal

from pydantic import Field

from rlrun.config.architecture import Architecture
from rlrun.config.types import (
    Count,
    CountOrZero,
    Duration,
    NativeValue,
    NonNegative,
    Positive,
    Section,
    Share,
    Text,
    Texts,
    Variables,
)


class Lora(Section):
    rank: CountOrZero = 0
    """Rank of the adapters on all linear layers; 0 trains every weight instead."""
    alpha: Positive = 16.0
    """The adapters' output is scaled by alpha / rank."""


class Parallel(Section):
    tensor: Count = 1
    """GPUs that share each layer."""
    pipeline: Count = 1
    """Stages that the layers are cut into."""
    context: Count = 1
    """GPUs that share each sequence."""
    expert: Count = 1
    """GPUs that share a layer's experts."""

    @property
    def gpus_per_replica(self) -> int:
        return self.tensor * self.pipeline * self.context


class Model(Section):
    name: Text
    """Which model this is: its entry in the site file, and part of the run's id."""
    path: Text | None = None
    """Hugging Face weights: a folder or a hub name."""
    megatron_checkpoint: Text | None = None
    """Weights in Megatron's format."""
    tokenizer: Text | None = None
    """The tokenizer, where it does not come with the weights."""
    from_scratch: bool = False
    """Start from random weights of this architecture, with the env's words as the vocabulary."""
    recompute: bool = False
    """Recompute each layer's activations in the backward pass, to save memory."""
    lora: Lora = Lora()
    parallel: Parallel = Parallel()
    architecture: Architecture | None = None


class Algorithm(Section):
    name: Text
    """A label; it changes nothing."""
    policy_loss: Literal["ppo", "gspo", "cispo"] = "ppo"
    """Clamp each token's ratio; clamp one length-normalised ratio a sample; or weight by the clamped ratio."""
    clamp_eps_lower: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The probability ratio is held above 1 - this."""
    clamp_eps_upper: NonNegative = 0.2
    """The probability ratio is held below 1 + this."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Caps the ratio of a sample with a negative advantage; null for no cap."""
    group_size: Count = 8
    """Samples drawn for each prompt."""
    prompts_per_step: Count = 8
    """Prompts in each rollout."""
    minibatches: Count = 1
    """Optimiser updates in each pass over a rollout."""
    passes: Count = 1
    """Passes over each rollout."""
    kl_beta: NonNegative = 0.0
    """Weight in the loss of the KL to the starting model; 0 turns it off."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """With d = log p - log p_ref: `k1` is d, `k2` is d²/2, `k3` is exp(-d) + d - 1."""
    kl_reward_beta: NonNegative = 0.0
    """A sample's summed log p - log p_ref, times this, is taken off its reward."""
    entropy_bonus: NonNegative = 0.0
    """Weight of the policy's entropy, which is taken off the loss."""
    tis_cap: Positive | None = None
    """Weight each token by trainer probability / sampler probability, capped here; null for no weights."""
    dynamic_sampling: bool = False
    """Replace groups whose rewards are all equal with new prompts."""
    overlong_fraction: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Over this last part of `rollout.max_response_tokens`, a penalty grows from 0; 0 turns it off."""
    overlong_penalty: Positive = 1.0
    """What a response of the greatest length loses."""
    baseline: Literal["group_mean", "leave_one_out"] = "group_mean"
    """An advantage is a reward less the mean of its group, or of the others in its group."""
    normalize_by_std: bool = True
    """Divide advantages by the standard deviation of their group's rewards."""
    loss_aggregation: Literal["token_mean", "sequence_mean", "constant"] = "token_mean"
    """Average a mini-batch over its tokens, over its samples' means, or over its samples' sums / divisor."""
    loss_divisor: Positive | None = None
    """What `constant` aggregation divides each sample's summed loss by."""

    @property
    def uses_reference(self) -> bool:
        return bool(self.kl_beta or self.kl_reward_beta)

    @property
    def samples_per_step(self) -> int:
        return self.prompts_per_step * self.group_size

    @property
    def samples_per_update(self) -> int:
        return self.samples_per_step // self.minibatches

    @property
    def updates_per_step(self) -> int:
        return self.minibatches * self.passes


class Rollout(Section):
    temperature: Positive = 1.0
    """Sampling temperature."""
    top_p: Share = 1.0
    """Sample from the likeliest tokens that together have this probability."""
    max_prompt_tokens: Count | None = None
    """Longer prompts are left out."""
    max_response_tokens: Count | None = None
    """One turn of a response is cut off here."""
    max_total_tokens: Count | None = None
    """A response is cut off when it and its prompt reach this."""
    max_turns: Count = 1
    """Most turns of the model in one sample."""
    eval_temperature: NonNegative = 0.0
    """Sampling temperature of evaluations; 0 is greedy."""
    eval_top_p: Share = 1.0
    """Top-p of evaluations."""
    eval_samples: Count = 1
    """Samples for each evaluation prompt."""
    engine: Literal["vllm", "sglang"] | None = None
    """The inference engine; null for the backend's usual one."""
    engine_gpus: Count = 1
    """GPUs that share one engine, by tensor parallelism."""
    engine_memory_fraction: Share | None = None
    """The part of a GPU's memory that the engine takes; null for the backend's default."""
    separate_gpus: CountOrZero = 0
    """How many of the hardware's GPUs only generate; with 0, all of them train and generate in turn."""
    asynchronous: bool = False
    """Generate while training, with weights that may be some updates old."""
    partial: bool = False
    """Let an unfinished sample go on under newer weights."""


class Optim(Section):
    lr: Positive = 1e-6
    """AdamW's peak learning rate."""
    schedule: Literal["constant", "cosine", "linear"] = "constant"
    """After the warm-up the rate stays, or falls to 0 at the run's end."""
    warmup_steps: CountOrZero = 0
    """Rollouts over which the rate rises from 0."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay."""
    grad_clip: Positive | None = 1.0
    """Largest gradient norm; null for no clipping."""
    adam_beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """Decay of the gradient's running mean."""
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """Decay of the squared gradient's running mean."""
    adam_eps: Positive = 1e-8
    """Added to Adam's denominator."""
    micro_batch_size: Count | None = None
    """Samples in one forward pass on one device; null lets the backend choose."""
    micro_batch_tokens: Count | None = None
    """Fill each forward pass with up to this many tokens instead."""
    offload: bool = False
    """Keep the optimiser's state in host memory."""


class Env(Section):
    name: Text
    """A label; it changes nothing."""
    train_data: Text | None = None
    """A JSON Lines, JSON, CSV or Parquet file; a hub name, as `OWNER/NAME[:CONFIG][:SPLIT]`; or a built-in's name."""
    eval_data: Text | None = None
    """The same; null holds a part of the training data out."""
    reward: Text | None = None
    """`FILE.py:FUNCTION` or a built-in's name; null where the env, and so the data's layout, is a framework's own."""
    include: Texts = []
    """Files and folders that the reward imports or reads, to be copied beside it."""
    prompt_column: Text | None = None
    """The column of prompts; null finds `prompt` or a synonym."""
    answer_column: Text | None = None
    """The column of answers, with dots for a nested one; null finds `answer` or a synonym."""
    prompt_template: Text | None = None
    """Text around each prompt that is not already a chat; `{prompt}` marks its place."""
    system_prompt: Text | None = None
    """The system turn of each prompt that has none."""
    held_out: Count | None = None
    """Prompts held out where there is no `eval_data`; null is a tenth of them, and at most 500."""
    split_seed: CountOrZero = 0
    """Chooses the held-out prompts. It is not `run.seed`, so that all seeds are evaluated on the same ones."""
    reward_timeout: Annotated[float, Field(gt=0, le=86_400)] = 60.0
    """Seconds that one call of the reward may take."""
    failed_reward: float = 0.0
    """What a sample gets if the reward raises, times out or gives no finite number. Each is counted and reported."""
    reward_workers: Count = 8
    """Most processes that run a plain reward function at once, for each process of the trainer that calls it."""
    shuffle: bool = True
    """Shuffle the prompts in each epoch."""
    variables: Variables = {}
    """Environment variables that define the env, and so are part of the run's id."""

    @property
    def is_portable(self) -> bool:
        """Whether rlrun reads the data and runs the reward, rather than the framework."""
        return self.reward is not None


class Hardware(Section):
    name: Text
    """A label; it changes nothing."""
    nodes: Count = 1
    """All of the job's nodes, inference included."""
    gpus_per_node: CountOrZero = 0
    """0 trains on the CPU."""
    gpu: Text | None = None
    """The kind of GPU, such as `h100`; `mps` is Apple's, and any other is driven by CUDA."""
    gpu_memory_gib: Positive | None = None
    """Memory of one GPU, for the memory check."""

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node

    @property
    def device(self) -> Literal["cpu", "cuda", "mps"]:
        if self.gpus_per_node == 0:
            return "cpu"
        return "mps" if self.gpu == "mps" else "cuda"


class BackendSettings(Section):
    name: Text
    """Which trainer runs. Choose it with `backend=`."""
    version: Text | None = None
    """The framework version whose keys are emitted."""
    engine: Literal["fsdp", "megatron"] | None = None
    """Where the framework has both; null is `megatron` if a tensor, pipeline or expert size needs it."""
    python: Text | None = None
    """The interpreter that has the framework."""
    checkout: Text | None = None
    """The framework's source tree."""
    entrypoint: Text | None = None
    """A fork's script or module, in place of the framework's."""
    variables: Variables = {}
    """Environment variables for the trainer. They are saved with the run, so secrets are refused."""
    container: Text | None = None
    """An image for the trainer to run in; `python` and `checkout` are then paths inside it."""
    container_runtime: Literal["pyxis", "apptainer"] | None = None
    """Null is `apptainer` for a `.sif` file and for any launcher but SLURM, and otherwise `pyxis`."""
    mounts: Texts = []
    """Folders for the container to see, as `PATH` or `PATH:INSIDE`. The run, the model and the data always are."""


class LauncherSettings(Section):
    name: Text
    """What starts the run. Choose it with `launcher=`."""
    max_parallel: Count | None = None
    """Most runs of a sweep at once; null for as many as there is room for."""
    retries: CountOrZero = 0
    """How often in a row a run is started again after an attempt that saved nothing; with 0 any crash fails it."""
    startup_time: Duration = "00:10:00"
    """How long the nodes may take to start and to register their GPUs."""
    interface: Text | None = None
    """The network interface on which nodes reach each other, such as `ib0`; null goes by host name."""
    ray_start: Texts = []
    """More arguments for `ray start`, each as `--name=value`, where rlrun starts a private Ray."""
    account: Text | None = None
    """SLURM: the account to charge."""
    partition: Text | None = None
    """SLURM: the partition."""
    qos: Text | None = None
    """SLURM: the quality of service."""
    constraint: Text | None = None
    """SLURM: the features that the nodes must have."""
    time: Duration | None = None
    """SLURM: the limit of one allocation, such as `4:00:00` or `4h`; null for the partition's."""
    save_margin: Duration | None = None
    """SLURM: how long before the limit a run saves and requeues; null is a tenth of it, from 30 s to 15 min."""
    cpus_per_node: Count | None = None
    """SLURM: null is 8 for each GPU, or 4 without GPUs."""
    memory: Text | None = None
    """SLURM: memory for each node, such as `500G`; `0` is all of it, and null the cluster's default."""
    setup: Texts = []
    """SLURM: lines for bash to run first, such as `module load cuda`. Nothing in them is interpolated."""
    sbatch: dict[str, bool | int | str] = {}
    """SLURM: any other option of sbatch, without its dashes; `true` is a bare flag."""
    srun: Texts = []
    """SLURM: more arguments for srun."""
    address: Text | None = None
    """Ray: the dashboard's URL; null is `$RAY_API_SERVER_ADDRESS`, or `$RAY_ADDRESS` if that is a URL."""
    token_file: Text | None = None
    """Ray: the file that holds its token; null looks where Ray's own tools do."""


class Wandb(Section):
    project: Text | None = None
    """The Weights & Biases project to log to; null logs nothing there."""
    entity: Text | None = None
    """Its team or user; null for your default."""
    mode: Literal["online", "offline"] | None = None
    """`offline` only writes files, for `wandb sync`; null follows `$WANDB_MODE`."""
    tags: Texts = []
    """Tags for the W&B run."""


class RunSettings(Section):
    steps: Count | None = None
    """The run's length in rollouts. Setting it clears an earlier `run.epochs`."""
    epochs: Count | None = None
    """The run's length in passes over the data. Setting it clears an earlier `run.steps`."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the data order, the sampling and new weights."""
    name: Text | None = None
    """A label; null builds one from the model, the env and what a sweep varies."""
    root: Text = "outputs"
    """Where run folders go."""
    eval_every: Count | None = None
    """Rollouts between evaluations on held-out data."""
    save_every: Count | None = None
    """Rollouts between checkpoints; null saves only at the end."""
    exit_every: Count | None = None
    """Rollouts after which the trainer saves and exits, to be started again."""
    keep_checkpoints: Count | None = 2
    """How many of the newest checkpoints stay; null keeps all."""
    keep_every: Count | None = None
    """Checkpoints at multiples of this many rollouts stay too."""
    secrets: Texts = []
    """Names of environment variables that the trainer needs, and whose values are written nowhere."""


class Run(Section):
    """One experiment, fully described."""

    model: Model
    algorithm: Algorithm
    rollout: Rollout = Rollout()
    optim: Optim = Optim()
    env: Env
    hardware: Hardware
    backend: BackendSettings
    launcher: LauncherSettings
    run: RunSettings = RunSettings()
    wandb: Wandb = Wandb()
    native: dict[str, dict[str, NativeValue]] = {}
    """`native.BACKEND.KEY`: any of a framework's own keys, or a flag without its dashes."""

    @property
    def own_native(self) -> dict[str, NativeValue]:
        """The native keys of the backend that will run."""
        return self.native.get(self.backend.name, {})

    @property
    def training_gpus(self) -> int:
        return self.hardware.gpus - self.rollout.separate_gpus

    @property
    def training_engine(self) -> Literal["fsdp", "megatron"]:
        parallel = self.model.parallel
        return self.backend.engine or (
            "megatron" if parallel.tensor * parallel.pipeline * parallel.expert > 1 else "fsdp"
        )

    @property
    def overlong_buffer_tokens(self) -> int:
        """How many tokens before the response limit the overlong penalty starts; 0 if there is none."""
        return int(round(self.algorithm.overlong_fraction * (self.rollout.max_response_tokens or 0), 6))

    @property
    def variables(self) -> dict[str, str]:
        return self.backend.variables | self.env.variables

    def value(self, key: str) -> Any:
        """The value at a dotted key, such as `optim.lr`."""
        return attrgetter(key)(self)
