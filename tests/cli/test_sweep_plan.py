from rlrun.runtime.files import try_lock
from rlrun.runtime.state import LOCK_FILE, State, Submission, write_state
from rlrun.store.freeze import freeze
from tests.helpers import TINY, job, plan
from tests.store.planting import checkpoint


def test_the_table_has_only_what_varies(train):
    pinned = ["algorithm.clamp_eps_upper=0.2", "algorithm.kl_beta=0", "run.seed=range(1)"]
    lines = train("sweep=grpo_grid", *TINY, *pinned, "--dry-run").out.splitlines()
    rows = [[job(*TINY, "algorithm.minibatches=4", f"algorithm.group_size={n}").id, n] for n in ("8", "16")]
    assert [line.split() for line in lines[1:5]] == [["id", "group_size"], *rows, []]


def test_the_table_says_what_a_rerun_would_train(train):
    arguments = [*TINY, "sweep.seeds=7"]
    jobs = [run.job for run in plan(*arguments).runs]
    planted = [("done", 100), ("running", 20), ("cancelled", 40), ("failed", 0), ("done", 60)]
    for one, (state, step) in zip(jobs, planted, strict=False):
        freeze(one, fresh=False)
        if step:
            checkpoint(one, step)
        write_state(one.directory, State(state, 1))
    freeze(jobs[5], fresh=False, submission=Submission("slurm", "ticket", "cluster", "user"))
    with try_lock(jobs[1].directory / LOCK_FILE):
        out = train(*arguments, "--dry-run").out
        actions = [run["action"] for run in train(*arguments, "--dry-run", "--json").json["runs"]]
    assert [" ".join(line.split()[2:]) for line in out.splitlines()[2:9]] == [
        "done",
        "running",
        "cancelled: resumes after step 40",
        "failed: starts again",
        "done: resumes after step 60",
        "queued",
        "",
    ]
    assert "4 of 7 runs (2 to resume, 1 to retry)" in out
    assert actions == ["skip", "skip", "resume", "retry", "resume", "skip", "start"]
    assert "7 of 7 runs" in train(*arguments, "--dry-run", "--fresh").out


def test_a_finding_that_many_points_share_is_cut_short(train):
    arguments = ["-m", *TINY, "algorithm.group_size=range(1,30,3)", "algorithm.minibatches=3"]
    lines = [line for line in train(*arguments).err.splitlines() if "batch-not-divisible" in line]
    assert (len(lines), "And 6 more" in lines[-1]) == (5, True)
    assert all(run["findings"][0]["code"] == "batch-not-divisible" for run in train(*arguments, "--json").json["runs"])


def test_the_json_of_a_named_sweep(train):
    arguments = ["sweep=kl_beta", *TINY, "run.seed=0", "--json"]
    varied = [run["varied"] for run in train(*arguments, "--dry-run").json["runs"]]
    assert varied == [{"algorithm.kl_beta": beta} for beta in (0, 0.001, 0.01, 0.1)]
    assert len(train(*arguments, "--cfg", "job").json) == 4
