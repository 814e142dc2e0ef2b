import time

from rlrun.runtime.job_environment import Allocation


def test_without_scontrol_nothing_waits_and_the_deadline_is_still_known(monkeypatch, tmp_path):
    monkeypatch.setattr(time, "sleep", lambda seconds: 1 / 0)
    for name, value in {"PATH": tmp_path, "SLURM_JOB_ID": 7, "SLURM_JOB_END_TIME": int(time.time()) + 3600}.items():
        monkeypatch.setenv(name, str(value))
    allocation, now = Allocation(None), time.monotonic()
    assert (allocation.requeue(), allocation.is_closing()) == (False, False)
    assert (allocation.ends_before(now + 3000), allocation.ends_before(now + 3600)) == (False, True)
