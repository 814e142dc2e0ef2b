import io

from rlrun.cli.views.progress import print_summary, result_json, watching
from rlrun.launch import Progress
from rlrun.runtime.reward_failures import Tally
from rlrun.store.freeze import freeze
from tests.helpers import TINY, job


def test_a_sweeps_summary_names_the_runs_whose_reward_failed():
    sound, failing = results = [Progress(job(*TINY, f"run.seed={seed}"), "done") for seed in (1, 2)]
    failing.job.directory.mkdir(parents=True)
    tally = Tally(failing.job.directory)
    for kind in ("raised", "raised", "timed_out"):
        tally.add(kind, "raised KeyError: 'x'")
    stream = io.StringIO()
    print_summary(results, [["seed"], ["1"], ["2"]], stream, fresh=False)
    (line,) = [line for line in stream.getvalue().splitlines() if "KeyError" in line]
    assert line.startswith(f"{failing.job.id}: The reward failed on 3 samples")
    assert [result_json(run)["reward_failures"] for run in (sound, failing)] == [{}, {"raised": 2, "timed_out": 1}]


def test_status_and_report_tell_of_them(rlrun):
    failing = job(*TINY)
    freeze(failing, fresh=False)
    Tally(failing.directory).add("timed_out", "took too long")
    assert rlrun("status").out.endswith("the reward failed on 1 sample\n")
    assert rlrun("status", "--json").json["runs"][0]["reward_failures"] == {"timed_out": 1}
    assert "reward-failed  The reward failed on 1 sample of" in rlrun("report").out


def test_the_progress_line_has_the_count_so_far():
    stream = io.StringIO()
    with watching(1, stream) as watch:
        watch(Progress(job(*TINY), "running", rows=[{"step": 1, "reward": 0.5, "reward_failures": 1200}]))
    assert stream.getvalue().endswith("reward 0.50  reward failures 1,200\n")
