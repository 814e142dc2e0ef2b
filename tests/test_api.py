import inspect
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rlrun as package
from rlrun import RlrunError, api, dry_run, load_runs, load_steps
from rlrun.cli.completion.vocabulary import _parameters
from rlrun.runtime import metrics
from rlrun.store.freeze import freeze
from tests.helpers import AWKWARD, HEADLINE, ROOT, TINY, job, write, write_site


def refusal(function, *arguments, **options):
    with pytest.raises(RlrunError) as raised:
        function(*arguments, **options)
    return raised.value.findings


@pytest.mark.heavy
def test_the_examples_of_the_manual_run(capsys):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    names = {}
    exec("\n".join(examples), names)
    assert "'state': 'done'" in capsys.readouterr().out

    with ThreadPoolExecutor() as elsewhere:
        again = elsewhere.submit(api.train, *names["base"], grid=names["grid"]).result()
    assert all(run["remark"] for run in again)
    assert [run | {"remark": None} for run in again] == names["runs"]
    assert len(list(Path("outputs").glob("*/logs/*"))) == 2


def test_importing_the_package_imports_nothing_else():
    code = "import sys; before = set(sys.modules); import rlrun; print(*set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["rlrun"]


def test_no_name_of_the_api_is_that_of_a_module():
    assert set(package.__all__).isdisjoint(path.stem for path in Path(package.__file__).parent.iterdir())
    assert all(getattr(package, name) is getattr(api, name) for name in package.__all__)
    assert set(package.__all__) <= set(dir(package))
    assert not hasattr(package, "nothing")


def test_every_flag_that_changes_a_launch_is_an_argument():
    only_for_printing = {"dry_run", "json", "cfg", "resolve", "notes", "help"}
    flags = {flag.name.replace("config_dir", "config_dirs") for flag in _parameters("train")} - only_for_printing
    assert flags <= set(inspect.signature(api.train).parameters)


def test_a_dry_run_is_the_command_line_s_plan(train):
    write("mine/algorithm/wide.yaml", "{defaults: [grpo], group_size: 16}")
    typed = train(*TINY, "-m", "algorithm=wide", "optim.lr=1e-5,0.01", "--config-dir=mine", "--dry-run", "--json")
    grid = {"optim.lr": np.array([1e-5, 0.01])}
    assert dry_run(*TINY, {"algorithm": "wide"}, grid=grid, config_dirs=Path("mine")) == typed.json
    assert not Path("outputs").exists()


def test_python_values_arrive_as_they_are():
    values = {"optim": {"grad_clip": None, "offload": np.bool_(False)}, "run.seed": np.int64(3)}
    values |= {"run.root": Path("a b,c"), "wandb.tags": ("true", "1,2"), "run.name": "1.10"}
    (run,) = dry_run(*TINY, values)["runs"]
    config = run["config"]
    assert (config["optim"]["grad_clip"], config["run"]["seed"], config["run"]["name"]) == (None, 3, "1.10")
    assert (config["run"]["root"], config["wandb"]["tags"]) == (str(Path("a b,c").absolute()), ["true", "1,2"])


def test_any_text_stays_text(samples):
    rng = random.Random(0)
    pieces = [*AWKWARD, "${run.seed}", "${", "\\", "null", "range(3)", "\n"]
    texts = list({"".join(rng.choices(pieces, k=rng.randint(1, 6))): None for _ in range(samples(40, 600))})
    for text in texts[:10]:
        assert dry_run(*TINY, {"run.name": text})["runs"][0]["name"] == text
    swept = dry_run(*TINY, grid={"env.variables.NOTE": texts})["runs"]
    assert [run["config"]["env"]["variables"]["NOTE"] for run in swept] == texts


@pytest.mark.parametrize(
    ("overrides", "options", "told"),
    [
        ([{"optim.lr": -1}], {}, "optim.lr is -1"),
        ([{"optim.lr": object()}], {}, "optim.lr has the type object"),
        ([["optim.lr=1"]], {}, "*list"),
        ([], {"grid": {"optim.lr": []}}, "no values for optim.lr"),
        (["optim.lr=1,2"], {}, "several values"),
        ([], {"config_dirs": "nowhere"}, "nowhere is not a folder"),
    ],
)
@pytest.mark.parametrize("function", [dry_run, api.train])
def test_bad_input_is_refused_with_a_finding(function, overrides, options, told):
    assert told in refusal(function, *TINY, *overrides, **options)[0].message
    assert not Path("outputs").exists()


def test_needs_refuse_a_launch_and_the_limit_needs_a_yes():
    assert "needs" in {finding["level"] for finding in dry_run(*HEADLINE)["runs"][0]["findings"]}
    assert "needs" in {finding.level for finding in refusal(api.train, *HEADLINE)}
    write_site("limits: {gpu_hours: 10}")
    for yes in (False, True):
        codes = {finding.code for finding in refusal(api.train, *HEADLINE, "launcher.time=4h", yes=yes)}
        assert ("over-gpu-hours" in codes) != yes


def test_a_failed_run_is_a_row_and_a_warning_is_python_s():
    write("conf/model_env/no_such_pair.yaml", "")
    broken = {"backend.entrypoint": "no_such_module"}
    assert [finding.level for finding in refusal(api.train, *TINY, broken, strict=True)] == ["warning"]
    with pytest.warns(UserWarning, match="no_such_pair") as caught:
        (run,) = api.train(*TINY, broken)
    assert caught[0].filename == __file__
    assert run["state"] == "failed"
    assert run["remark"]


def test_an_interruption_reaches_the_caller():
    def interrupt(progress):
        if progress["state"] == "running":
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        api.train(*TINY, watch=interrupt)
    assert load_runs()[0]["state"] != "running"


def test_runs_are_loaded_by_any_of_their_names():
    jobs = [job(*TINY, f"optim.lr={lr}", f"run.name=lr{lr}", "run.root=there") for lr in (0.1, 0.2)]
    for one in jobs:
        freeze(one, fresh=False)
        metrics.append_row(one.directory, {"step": 1, "reward": one.run.optim.lr})
    both = load_runs(["lr0.1", jobs[1].id[:8]], root=Path("there"))
    assert [(run["optim.lr"], run["reward"]) for run in both] == [(0.1, 0.1), (0.2, 0.2)]
    assert [row["reward"] for row in load_steps(both)] == [0.1, 0.2]
    assert load_steps(both[1]) == load_steps(jobs[1].directory) != []
    assert load_runs([], root="there") == load_runs() == []
    assert refusal(load_runs, "lr0.3", root="there")[0].code == "unknown-run"
    assert refusal(load_runs, [3])[0].code == "usage"
    write("there/damaged/run.json", "{")
    with pytest.warns(UserWarning, match="damaged") as caught:
        assert len(load_runs(root="there")) == 2
    assert caught[0].filename == __file__
