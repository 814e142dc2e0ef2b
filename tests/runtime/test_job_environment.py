import time
from dataclasses import replace

import pytest

from rlrun.runtime.job_environment import job_environment
from rlrun.store.launch_spec import launch_spec_of
from tests.helpers import TINY, job


def spec_for(launcher):
    return replace(launch_spec_of(job(*TINY)), launcher=launcher)


def test_without_scontrol_nothing_waits_and_the_deadline_is_still_known(monkeypatch, tmp_path):
    spec = spec_for("slurm")
    monkeypatch.setattr(time, "sleep", lambda seconds: 1 / 0)
    for name, value in {"PATH": tmp_path, "SLURM_JOB_ID": 7, "SLURM_JOB_END_TIME": int(time.time()) + 3600}.items():
        monkeypatch.setenv(name, str(value))
    slurm, now = job_environment(spec, is_submitted=True), time.monotonic()
    assert (slurm.requeue(), slurm.is_closing()) == (False, False)
    assert (slurm.ends_before(now + 3000), slurm.ends_before(now + 3600)) == (False, True)


@pytest.mark.parametrize(
    ("launcher", "in_slurm", "is_submitted", "expected"),
    [
        ("slurm", True, True, ("srun", True, False)),
        ("slurm", True, False, ("srun", False, False)),
        ("slurm", False, False, (None, False, False)),
        ("local", True, False, (None, False, False)),
        ("ray", True, True, (None, False, True)),
    ],
)
def test_only_a_submitted_slurm_job_is_an_allocation(monkeypatch, launcher, in_slurm, is_submitted, expected):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    if in_slurm:
        monkeypatch.setenv("SLURM_JOB_ID", "7")
    found = job_environment(spec_for(launcher), is_submitted=is_submitted)
    assert (found.node_runner, found.is_allocation, found.joins_ray_cluster) == expected


def test_an_unknown_launcher_is_refused():
    with pytest.raises(SystemExit, match="launcher is pbs"):
        job_environment(spec_for("pbs"))
