"""`cancel` and `resume` treat a sweep otherwise than a run that is named, however few runs it has."""

import shutil
from pathlib import Path

import pytest

from rlrun.runtime.limits import WAITING
from rlrun.runtime.state import State, write_state
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import freeze
from tests.helpers import TINY, plan


@pytest.fixture
def jobs():
    """The two frozen runs of a halving."""
    planned = plan(*TINY, "run.steps=8", "sweep.halving=2", "algorithm.kl_beta=0,1")
    Path(planned.limits.file).parent.mkdir(parents=True)
    planned.limits.write()
    for run in planned.runs:
        freeze(run.job, fresh=False, stop=WAITING)
    return [run.job for run in planned.runs]


@pytest.fixture
def resumed(monkeypatch):
    """The jobs that `resume` would launch."""
    launched = []

    def launch_jobs(jobs, *_, **__):
        launched.extend(jobs)
        return [], 0

    monkeypatch.setattr("rlrun.cli.commands.resume.launch_jobs", launch_jobs)
    return launched


def drop(job):
    write_state(job.directory, State("stopped", 1, stopped_by="halving"))


@pytest.mark.parametrize("is_named", [False, True])
def test_the_only_run_of_a_sweep_is_cancelled_with_it_unless_it_is_named(is_named, jobs, rlrun):
    job, other = jobs
    shutil.rmtree(other.directory)
    assert rlrun("cancel", job.id if is_named else job.sweep.id).status == 0
    folder = RunFolder(job.directory)
    assert (folder.state().state, folder.was_cancelled_with_its_sweep()) == ("cancelled", not is_named)


@pytest.mark.parametrize("is_named", [False, True])
def test_the_only_run_of_a_sweep_stays_in_its_halving_unless_it_is_named(is_named, jobs, resumed, rlrun):
    job, other = jobs
    shutil.rmtree(other.directory)
    drop(job)
    assert rlrun("resume", job.id if is_named else job.sweep.id).status == 0
    assert [one.sweep_limits is None for one in resumed] == [is_named]


def test_a_run_that_is_named_beside_its_sweep_alone_leaves_the_halving(jobs, resumed, rlrun):
    named, other = jobs
    drop(named)
    drop(other)
    assert rlrun("resume", named.sweep.id, named.id).status == 0
    assert {job.id: job.sweep_limits is None for job in resumed} == {named.id: True, other.id: False}
