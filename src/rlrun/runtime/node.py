"""One node's part in one attempt: meet the other nodes, run the trainer, report, and leave no process behind."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlrun.runtime import environment, image_check, processes, ray_cluster
from rlrun.runtime.image_check import ImageCheck
from rlrun.runtime.job_environment import job_environment
from rlrun.runtime.launch_spec import FIRST_NODE, read_launch_spec
from rlrun.runtime.mailbox import CHECK_IMAGE, HALT, HEAD, IMAGE_CHECKED, SAVE, Mailbox, Outcome
from rlrun.runtime.processes import Relay
from rlrun.runtime.ray_cluster import PrivateRay
from rlrun.runtime.secrets import Redactor, hub_token, secret_values
from rlrun.runtime.state import log_path

_RANK_FAILED = re.compile(rb"failed \(exitcode: (-?\d+)\) local_rank: (\d+)")
"""torchrun logs this, and then exits with 1 whatever the rank's status was."""
_RAY_LOST_A_PROCESS = re.compile(rb"ActorDiedError|ActorUnavailableError|WorkerCrashedError|NodeDiedError")
"""A driver turns the death of any worker into an exception, and so exits with 1."""


class _AttemptOverError(Exception):
    """Ends this node's part in the attempt, with the outcome to report if it has one."""

    def __init__(self, outcome: Outcome | None = None) -> None:
        self.outcome = outcome


class Node:
    """The process that runs the trainer on one node, for one attempt."""

    def __init__(self, run_dir: Path, attempt: int, command: Sequence[str], *, under_srun: bool) -> None:
        self._run_dir, self._attempt, self._command, self._under_srun = run_dir, attempt, command, under_srun
        self._spec, self._mailbox = read_launch_spec(run_dir), Mailbox(run_dir, attempt)
        self._job = job_environment(self._spec)
        self._index = self._job.node_index() if under_srun else 0
        self._where = f" on {socket.gethostname()}" if self._spec.nodes > 1 else ""
        self._signals = processes.StopSignals()
        self._secrets = [*secret_values(self._spec.secrets).values(), *hub_token()]
        self._relay = Relay(sys.stdout.buffer, self._secrets)
        self._deadline = time.monotonic() + self._spec.startup_seconds
        self._trainer: processes.Process | None = None
        self._ray: PrivateRay | None = None
        self._daemon: processes.Process | None = None

    def run(self, save_every: int) -> None:
        """Train, and report a failure to the mailbox: on a non-zero exit, srun would kill the others in clean-up."""
        outcome = None
        try:
            if save_every:
                interval = save_every * self._spec.marker.units_per_step
                self._command = self._spec.saving.command_with(self._command, interval)
            if 0 < self._spec.steps <= self._spec.marker.saved_step(self._run_dir):
                self._command = [*self._command, *(self._spec.closing_evaluation or ())]
            outcome = self._train()
        except _AttemptOverError as over:
            outcome = over.outcome
        except OSError as problem:
            outcome = Outcome(1, f"the trainer could not be started{self._where}: {problem}")
        finally:
            self._clean_up(outcome)

    def _train(self) -> Outcome:
        environment.prepare(self._command[0], self._spec.variables)
        if CHECK_IMAGE in self._mailbox.names() and (check := image_check.read_check(self._run_dir)):
            self._await_image_check(check)
        if environment.has_proxy():
            environment.bypass_proxy(self._hosts())
        elif self._spec.nodes > 1:
            self._mailbox.introduce(self._index, [])  # Another node may have a proxy, and would wait.
        command, starts = self._command, self._spec.starts
        if starts == "torchrun" and self._spec.nodes > 1:
            command = self._with_rendezvous(command)
        elif starts == "ray" and self._job.joins_ray_cluster:
            ray_cluster.route_workers(self._run_dir, self._attempt)
        elif starts == "ray" and not self._has_external_ray():
            self._form_ray()
        if starts == "ray" and self._index > 0:
            while not self._mailbox.outcomes():
                self._pause()
            raise _AttemptOverError
        # torchrun must live to end its ranks; any other trainer must not keep saving beside its successor.
        if_orphaned = signal.SIGTERM if starts == "torchrun" else signal.SIGKILL
        self._trainer = processes.start(command, self._relay.inlet, if_orphaned=if_orphaned)
        return self._watch(self._trainer)

    def _await_image_check(self, check: ImageCheck) -> None:
        """Have the first node check the image while the others wait. That time is no part of the start-up."""
        if self._index == 0:
            self._check_image(check)
            (self._run_dir / image_check.CHECKED_FILE).touch()
            self._mailbox.post(IMAGE_CHECKED)
        self._deadline += check.seconds
        self._await(lambda: IMAGE_CHECKED in self._mailbox.names(), "the first node did not start")
        self._deadline = time.monotonic() + self._spec.startup_seconds

    def _check_image(self, check: ImageCheck) -> None:
        answer = self._ask_inspector(check)
        if "problem" in answer:
            self._log(f"The keys of {check.image} could not be read, so the run starts unchecked: {answer['problem']}")
            return
        try:
            check.keep(self._run_dir, answer)
        except OSError as problem:
            self._log(f"The image's keys could not be kept, so set backend.version to its version: {problem}")
        if missing := check.missing(answer["tables"]):
            self._log(check.refusal(answer.get("version"), missing, most=len(missing)))
            raise _AttemptOverError(Outcome(1, check.refusal(answer.get("version"), missing), is_final=True))
        self._log(f"The {check.framework} in {check.image} has the command's keys")

    def _ask_inspector(self, check: ImageCheck) -> dict[str, Any]:
        file, deadline = self._mailbox.path / "answer", time.monotonic() + check.seconds
        # What an import prints would be taken for the trainer's metrics, or for the cause of its failure.
        inspector = processes.start(check.command(self._command[0], self._run_dir, file), subprocess.DEVNULL)
        try:
            while inspector.poll() is None:
                if time.monotonic() > deadline:
                    return {"problem": f"there was no answer in {check.seconds} s"}
                self._pause()
            if self._signals.received:  # The next attempt asks again.
                raise _AttemptOverError
            return dict(json.loads(Redactor(self._secrets).masked(file.read_bytes())))
        except (OSError, ValueError):
            return {"problem": Outcome.of("their reader", inspector.wait()).reason}
        finally:
            processes.stop(inspector, grace_seconds=0)
            file.unlink(missing_ok=True)

    def _log(self, sentence: str) -> None:
        os.write(self._relay.inlet, f"rlrun: {sentence.rstrip('.')}.\n".encode(errors="replace"))

    def _watch(self, trainer: processes.Process) -> Outcome:
        asked = False
        while trainer.poll() is None:
            if self._spec.saves_on_sigterm and not asked and (self._signals.received or SAVE in self._mailbox.names()):
                asked = True
                # torchrun would give its ranks only 30 s, and take the rendezvous down with it.
                ranks = processes.children_of(trainer.pid) if self._spec.starts == "torchrun" else []
                for pid in ranks or [trainer.pid]:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGTERM)
            self._pause()
        return Outcome.of(f"the trainer{self._where}", trainer.returncode)

    def _pause(self) -> None:
        """Sleep briefly, and raise if the attempt is over."""
        # When SLURM signals, it also sets the time by which all must be gone; until then a save may finish.
        may_save = self._under_srun and self._trainer is not None and self._spec.saves_on_sigterm
        failed = self._spec.nodes > 1 and any(outcome.status for outcome in self._mailbox.outcomes())
        if failed or HALT in self._mailbox.names() or (self._signals.received and not may_save):
            raise _AttemptOverError
        if self._ray and self._daemon and self._daemon.poll() is not None:
            raise self._ray_failure(Outcome.of(f"Ray{self._where}", self._daemon.returncode or 1))
        seconds = 0.5 if self._under_srun else 0.1
        if self._trainer:
            processes.wait(self._trainer, seconds)
            processes.reap_orphans([child.pid for child in (self._trainer, self._daemon) if child])
        else:
            time.sleep(seconds)

    def _await(self, condition: Callable[[], bool], what: str) -> None:
        while not condition():
            if time.monotonic() > self._deadline:
                seconds = self._spec.startup_seconds
                raise self._ray_failure(Outcome(1, f"{what} within launcher.startup_time ({seconds} s)"))
            self._pause()

    def _hosts(self) -> list[str]:
        """Return the addresses and names of all the run's nodes."""
        spec, hosts = self._spec, environment.own_hosts()
        if spec.starts == "ray" and (self._job.joins_ray_cluster or self._has_external_ray()):
            hosts += ray_cluster.cluster_hosts(self._command[0], spec.startup_seconds)
        self._mailbox.introduce(self._index, hosts)
        if self._under_srun:
            self._await(lambda: len(self._mailbox.introductions()) >= spec.nodes, "not all nodes started")
        return self._mailbox.hosts()

    def _with_rendezvous(self, command: Sequence[str]) -> list[str]:
        address = environment.own_address(self._spec.interface)
        if self._index == 0:
            self._mailbox.post(HEAD, f"{address}:{environment.free_ports(1)[0]}")
        self._await(lambda: HEAD in self._mailbox.names(), "the first node did not start")
        at = next(at for at, word in enumerate(command) if word.startswith(f"--rdzv-endpoint={FIRST_NODE}"))
        seconds = self._spec.startup_seconds
        settings = f"is_host={int(self._index == 0)},join_timeout={seconds},read_timeout={seconds}"
        meeting = [f"--rdzv-endpoint={self._mailbox.read(HEAD)}", f"--rdzv-conf={settings}", f"--local-addr={address}"]
        return [*command[:at], *meeting, *command[at + 1 :]]

    def _has_external_ray(self) -> bool:
        """Return whether the user has named a Ray cluster. A job inherits its submitter's shell by accident."""
        if self._under_srun:
            return "RAY_ADDRESS" in self._spec.variables and os.environ["RAY_ADDRESS"] != "auto"
        return "RAY_ADDRESS" in os.environ

    def _form_ray(self) -> None:
        self._ray = ray = PrivateRay(self._command[0], self._spec, self._mailbox)
        if self._index > 0:
            self._await(lambda: HEAD in self._mailbox.names(), "Ray's head did not start")
            self._daemon = ray.join()
            return
        self._daemon = ray.start_head()
        self._await(ray.is_listening, "Ray's head did not start")
        ray.announce()
        readiness, gpus = ray.start_readiness_check(), self._spec.nodes * self._spec.gpus_per_node
        self._await(lambda: readiness.poll() is not None, f"not all {gpus} GPUs registered with Ray")
        if readiness.returncode:
            raise self._ray_failure(Outcome.of("the first connection to Ray", readiness.returncode))

    def _ray_failure(self, outcome: Outcome) -> _AttemptOverError:
        if self._ray:
            os.write(self._relay.inlet, self._ray.output())
        return _AttemptOverError(outcome)

    def _clean_up(self, outcome: Outcome | None) -> None:
        if self._trainer:
            processes.stop(self._trainer)
        if self._daemon:
            processes.stop(self._daemon, grace_seconds=0)  # It has nothing to save, and drains for half a minute.
        processes.kill_descendants()
        self._relay.close()
        if self._spec.starts == "torchrun" and (rank := _RANK_FAILED.search(self._relay.tail)):
            outcome = Outcome.of(f"local rank {int(rank[2])}{self._where}", int(rank[1]))
        elif outcome and outcome.status and _RAY_LOST_A_PROCESS.search(self._relay.tail):
            outcome = replace(outcome, lost_a_process=True)
        try:
            if self._ray and outcome and outcome.status:
                logs = log_path(self._run_dir, self._attempt).with_suffix(f".ray{self._index}")
                self._ray.keep_logs(logs, Redactor(self._secrets))
            if outcome:
                self._mailbox.report(self._index, outcome)
        finally:
            if self._ray:
                self._ray.remove()
