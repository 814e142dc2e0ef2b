"""Building a job's launch spec, with the srun and container commands and the mounts that they need."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rlrun import backends
from rlrun.config.keys import DATA
from rlrun.config.schema import Run
from rlrun.runtime.checkpoints import Retention
from rlrun.runtime.duration import seconds_in
from rlrun.runtime.launch_spec import LaunchSpec
from rlrun.runtime.pace import Saving
from rlrun.store.base_model import KEYS, cache_of, pinned
from rlrun.store.job import Job

_MOST_LINKS = 8


def launch_spec_of(job: Job) -> LaunchSpec:
    run, command, launcher = pinned(job.run, job.pins), job.command, job.run.launcher
    return LaunchSpec(
        steps=job.facts.steps if job.command.marks_last_step else 0,
        marker=command.marker,
        launcher=launcher.name,
        starts=command.starts,
        nodes=run.hardware.nodes,
        gpus_per_node=run.hardware.gpus_per_node,
        saves_on_sigterm=command.saves_on_sigterm,
        retries=launcher.retries,
        startup_seconds=seconds_in(launcher.startup_time) or 0,
        save_margin_seconds=seconds_in(launcher.save_margin or ""),
        interface=launcher.interface,
        ray_start=launcher.ray_start,
        srun=_srun(run),
        container=apptainer_command(run),
        variables=list(command.variables),
        secrets=run.run.secrets,
        companion=job.companion,
        feeds=command.metrics,
        checkout=run.backend.checkout,
        retention=_retention(job),
        saving=Saving(run.run.save_every, run.run.exit_every, _save_flag(job)),
        pins=list(job.pins.values()),
        closing_evaluation=command.closing_evaluation if run.run.eval_every else None,
    )


def container_runtime(run: Run) -> str | None:
    backend = run.backend
    if backend.container is None:
        return None
    default = "apptainer" if backend.container.endswith(".sif") else run.launcher.properties.default_container_runtime
    return backend.container_runtime or default


def shared_paths(run: Run) -> list[str]:
    """Return what a container must see. A path that is not on this machine is taken to be in the image."""
    keys = KEYS if run.env.is_portable else KEYS + DATA  # A portable env's data is in the run folder.
    inputs, caches = list(filter(None, map(run.value, keys))), []
    if cache := cache_of(run):
        caches = list(cache.variables().values())
        folders = [cache.model(name) for name in inputs if not os.path.isabs(name)]
        inputs += [str(folder) for folder in folders if folder]
    linked = (path for given in filter(_is_here, inputs) for path in with_link_targets(given))
    paths = [*filter(_is_here, [run.backend.checkout or "", *caches]), *linked]
    return list(dict.fromkeys([run.run.root, *outermost(paths)]))


def pyxis_options(run: Run, mounts: Sequence[str]) -> list[str]:
    """Return srun's container options. A default image is read-only with no home, so `~/.triton` cannot be written."""
    writable = [] if "--container-readonly" in run.launcher.srun else ["--container-writable"]
    return [*writable, f"--container-image={run.backend.container}", f"--container-mounts={','.join(mounts)}"]


def apptainer_command(run: Run, root: Path | None = None) -> list[str]:
    """Return the command prefix. With `root` it is for no trainer: it has no GPU, and sees that, not `run.root`."""
    if container_runtime(run) != "apptainer":
        return []
    gpus = ["--nv"] if run.hardware.gpus and root is None else []
    binds = (f"--bind={mount}" for mount in _mounts(run, root))
    return ["apptainer", "exec", *gpus, *binds, str(run.backend.container)]


def with_link_targets(folder: str) -> list[str]:
    """Return the folder, and where the links in it lead. In the hub's cache, a model's files are all links."""
    links = _links_in(folder)
    if all(_resolves_lexically(link) for link in links):
        ways = [folder]
    else:  # `..` is relative to where the folder really is, so the link to the folder has to stay a link.
        link = next(filter(os.path.islink, [folder, *map(str, Path(folder).parents)]), folder)
        real = os.path.realpath(folder)
        ways, links = [os.path.dirname(link), os.path.realpath(link), real], _links_in(real)
    targets = [hop for link in links for hop in _hops(link)]
    shared = Counter(os.path.dirname(target) for target in set(targets) if os.path.isfile(target))
    return [*ways, *(os.path.dirname(target) if shared[os.path.dirname(target)] > 1 else target for target in targets)]


def outermost(paths: Iterable[str]) -> list[str]:
    """Drop the paths that another one contains. A link inside another is replaced by where it leads."""
    distinct = [path for path in dict.fromkeys(paths) if path != os.sep]

    def is_inside(path: str) -> bool:
        return any(path.startswith(f"{other}/") for other in distinct)

    def is_shown(path: str) -> bool:
        return any(os.path.realpath(path).startswith(f"{os.path.realpath(other)}/") for other in distinct)

    kept = (path for path in distinct if not (is_inside(path) and is_shown(path)))
    return list(dict.fromkeys(os.path.realpath(path) if is_inside(path) else path for path in kept))


def _save_flag(job: Job) -> str | None:
    """Return what precedes the interval in the command, if that has one which is plainly `run.save_every`."""
    interval = str((job.run.run.save_every or job.facts.steps) * job.command.marker.units_per_step)
    for words, keys in job.command.arguments:
        if keys[:1] == ("run.save_every",):
            if words[1:] == (interval,):
                return words[0]
            if len(words) == 1 and words[0].endswith(f"={interval}"):
                return words[0].removesuffix(interval)
    return None


def _retention(job: Job) -> Retention | None:
    layout, settings = backends.get(job.run.backend.name).checkpoint_layout(job.run), job.run.run
    if layout is None:
        return None
    return Retention(layout, settings.keep_checkpoints, settings.keep_every, settings.keep_best, job.finished)


def _is_here(path: str) -> bool:
    return os.path.isabs(path) and os.path.exists(path)


def _mounts(run: Run, root: Path | None = None) -> list[str]:
    own_root, *inputs = shared_paths(run)
    mounts = (str(root or own_root), *inputs, *run.backend.mounts)
    return list(dict.fromkeys(mount if ":" in mount else f"{mount}:{mount}" for mount in mounts))


def _srun(run: Run) -> list[str]:
    nodes = run.hardware.nodes
    words = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--cpu-bind=none", "--export=ALL"]
    words += ["--kill-on-bad-exit=1", "--wait=0"]
    if container_runtime(run) == "pyxis":
        words += pyxis_options(run, _mounts(run))
    return [*words, *run.launcher.srun]


def _links_in(folder: str) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return sorted(entry.path for entry in entries if entry.is_symlink() and os.path.exists(entry))
    return []


def _target(link: str) -> str:
    return os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))


def _resolves_lexically(link: str) -> bool:
    return os.path.exists(_target(link)) and os.path.samefile(link, _target(link))


def _hops(link: str) -> Iterator[str]:
    for _ in range(_MOST_LINKS):
        if not os.path.islink(link):
            return
        link = _target(link)
        if os.path.exists(link):
            yield link
