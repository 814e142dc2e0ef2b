import pytest

from rlrun.store.folder import likely_cause

OOM = "[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.16 GiB"
TIME_OUT = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=12, OpType=ALLREDUCE)"
TORCHRUN = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n=====\ntrain_rl.py FAILED"
BARE = "AssertionError at `assert n > 0`"


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (f"{OOM}\n{TIME_OUT}\n{TORCHRUN}", "out of GPU memory"),
        (f"{TIME_OUT}\n{TORCHRUN}", "NCCL time-out"),
        ("ModuleNotFoundError: No module named 'flash_attn'", "missing module flash_attn; check backend.python"),
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0.", "out of host memory"),
        ("OSError: [Errno 28] No space left on device", "the disk is full"),
        (f"[rank0]: \x1b[31mValueError: bad shape\x1b[0m\n{TORCHRUN}", "ValueError: bad shape"),
        ("No module named 'vllm._version', going on without\nTraceback:\nKeyError: 'prompt'", "KeyError: 'prompt'"),
        (f"[rank1]:     assert n > 0\n[rank1]:            ^^^^^\n[rank1]: AssertionError\n{TORCHRUN}", BARE),
        ('  File "a.py", line 3, in f\n    assert n > 0\nAssertionError\n', BARE),
        ('  File "<string>", line 1, in <module>\nNotImplementedError\n', "NotImplementedError"),
        (TORCHRUN, None),
        ("  nccl_timeout ... 600\nNCCL INFO NCCL_IB_TIMEOUT set by environment to 22\nstep 3", None),
    ],
)
def test_the_root_cause_is_named(log, cause):
    assert likely_cause(log) == cause
