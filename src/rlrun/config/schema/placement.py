"""The `hardware`, `backend` and `launcher` keys: where a run trains, and with what."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal

from rlrun.config.types import Count, CountOrZero, Duration, Mark, Positive, Section, Text, Texts, Variables
from rlrun.findings import RlrunError, error


class Hardware(Section):
    """The nodes and GPUs of a run."""

    name: Annotated[Text, Mark.BOOKKEEPING]
    """A label; it changes nothing."""
    nodes: Annotated[Count, Mark.PLACEMENT] = 1
    """All of the job's nodes, inference included."""
    gpus_per_node: Annotated[CountOrZero, Mark.PLACEMENT] = 0
    """0 trains on the CPU."""
    reserved_gpus: Annotated[CountOrZero, Mark.NO_MATHS] = 0
    """How many of the GPUs are left to a model that native keys start, such as a teacher or a reward model."""
    gpu: Annotated[Text | None, Mark.BOOKKEEPING] = None
    """The kind of GPU, such as `h100`; `mps` is Apple's, and any other is driven by CUDA."""
    gpu_memory_gib: Annotated[Positive | None, Mark.BOOKKEEPING] = None
    """Memory of one GPU, for the memory check. It follows `hardware.gpu`, where rlrun knows that kind."""

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node

    @property
    def device(self) -> Literal["cpu", "cuda", "mps"]:
        if self.gpus_per_node == 0:
            return "cpu"
        return "mps" if self.gpu == "mps" else "cuda"


class BackendSettings(Section):
    """The trainer, and where it is installed."""

    name: Annotated[Text, Mark.PLACEMENT]
    """Which trainer runs. Choose it with `backend=`."""
    version: Annotated[Text | None, Mark.PLACEMENT] = None
    """The release whose keys are written. Left unset beside a checkout or an install, it is what is found there."""
    engine: Annotated[Literal["fsdp", "megatron"] | None, Mark.NO_MATHS] = None
    """Where the framework has both; null is `megatron` if a tensor, pipeline or expert size needs it."""
    python: Annotated[Text | None, Mark.SITE] = None
    """The interpreter that has the framework."""
    checkout: Annotated[Text | None, Mark.SITE | Mark.PATH] = None
    """The framework's source tree."""
    entrypoint: Annotated[Text | None, Mark.NO_CELL | Mark.ALWAYS_MATHS] = None
    """A fork's script or module, in place of the framework's."""
    variables: Annotated[Variables, Mark.BOOKKEEPING] = {}
    """Environment variables for the trainer. They are saved with the run, so secrets are refused."""
    container: Annotated[Text | None, Mark.SITE] = None
    """An image for the trainer to run in; `python` and `checkout` are then paths inside it."""
    container_runtime: Annotated[Literal["pyxis", "apptainer"] | None, Mark.SITE] = None
    """Null is `apptainer` for a `.sif` file and for any launcher but SLURM, and otherwise `pyxis`."""
    mounts: Annotated[Texts, Mark.SITE] = []
    """Folders for the container to see, as `PATH` or `PATH:INSIDE`. The run and its inputs always are."""


@dataclass(frozen=True, kw_only=True)
class LauncherProperties:
    """All that code outside `launch/` knows of a launcher. No field has a default, so a new one must answer each."""

    is_multi_node: bool
    """Whether it can place a run on several machines."""
    install_is_remote: bool
    """Whether the trainer's interpreter and checkout may be on other machines only."""
    has_ray_cluster: bool
    """Whether a run joins a Ray cluster that exists already, so that rlrun starts none."""
    has_slurm_allocation: bool
    """Whether a run starts in a SLURM allocation, and reaches its nodes through srun."""
    signals_before_limit: bool
    """Whether a run gets SIGTERM before its time limit, or when it is preempted."""
    default_container_runtime: Literal["pyxis", "apptainer"]


LAUNCHER_PROPERTIES = {
    "local": LauncherProperties(
        is_multi_node=False,
        install_is_remote=False,
        has_ray_cluster=False,
        has_slurm_allocation=False,
        signals_before_limit=False,
        default_container_runtime="apptainer",
    ),
    "slurm": LauncherProperties(
        is_multi_node=True,
        install_is_remote=False,
        has_ray_cluster=False,
        has_slurm_allocation=True,
        signals_before_limit=True,
        default_container_runtime="pyxis",
    ),
    "ray": LauncherProperties(
        is_multi_node=True,
        install_is_remote=True,
        has_ray_cluster=True,
        has_slurm_allocation=False,
        signals_before_limit=False,
        default_container_runtime="apptainer",
    ),
}


def launcher_properties(name: str) -> LauncherProperties:
    if name not in LAUNCHER_PROPERTIES:
        message = (
            f"launcher.name is {name}, but must be one of {', '.join(LAUNCHER_PROPERTIES)}. Extend one in `defaults`."
        )
        raise RlrunError(error("bad-value", message, "launcher.name"))
    return LAUNCHER_PROPERTIES[name]


class LauncherSettings(Section):
    """How a run is started and restarted."""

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
    """SLURM: the limit of one allocation, such as `4:00:00` or `4h`; null suits the partition."""
    save_margin: Duration | None = None
    """SLURM: the least time before the limit at which a run saves and requeues; long steps make it more."""
    cpus_per_node: Count | None = None
    """SLURM: null is 8 for each GPU, or 4 without GPUs."""
    memory: Text | None = None
    """SLURM: memory for each node, such as `500G`; `0` is all of it, and null what the run is estimated to need."""
    setup: Texts = []
    """SLURM: lines for bash to run first, such as `module load cuda`. Nothing in them is interpolated."""
    sbatch: dict[str, bool | int | str] = {}
    """SLURM: any other option of sbatch, without its dashes; `true` is a bare flag."""
    srun: Texts = []
    """SLURM: more arguments for srun."""
    address: Text | None = None
    """Ray: the dashboard's URL; null is `$RAY_API_SERVER_ADDRESS`, or `$RAY_ADDRESS` if that is a URL."""
    token_file: Annotated[Text | None, Mark.PATH] = None
    """Ray: the file that holds its token; null looks where Ray's own tools do."""

    @property
    def properties(self) -> LauncherProperties:
        return launcher_properties(self.name)
