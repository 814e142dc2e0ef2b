import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pyarrow import parquet

from rlrun import backends
from rlrun.envs.layout import Layout
from rlrun.findings import RlrunError
from rlrun.plan.planner import Request, make_plan
from rlrun.runtime.reward import Grader
from rlrun.store.freeze import freeze
from tests.helpers import HEADLINE, findings, fixed, job, plan, the_error, write, write_site

CUSTOM = ("model=tiny", "env=custom", "env.train_data=problems.jsonl", "env.reward=reward.py:score")
CUSTOM += ("rollout.max_response_tokens=1", "rollout.max_prompt_tokens=null")
REWARD = "def score(response, answer):\n    return response == answer\n"


def write_rows(path, rows):
    return write(path, "".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(autouse=True)
def own_files(new_user):
    write_rows("problems.jsonl", ({"prompt": f"say {number}", "answer": number % 3} for number in range(40)))
    write("reward.py", REWARD)


def test_the_id_covers_contents_and_not_places():
    first = job(*CUSTOM).id
    write("elsewhere/p.csv", "Answer;Prompt\n" + "".join(f"{number % 3};say {number}\n" for number in range(40)))
    write("elsewhere/r.py", REWARD)
    assert (
        job(*CUSTOM, "env.train_data=elsewhere/p.csv", "env.reward=elsewhere/r.py", "env.reward_timeout=9").id == first
    )

    write("words.txt", "one")
    changes = ["env.split_seed=1", "env.held_out=5", "env.eval_data=problems.jsonl", "env.system_prompt=Hi"]
    changes += ["env.answer_column=prompt", "env.failed_reward=-1", "env.reward=exact_match", "env.include=words.txt"]
    ids = [first, *(job(*CUSTOM, change).id for change in changes)]
    for name in ("words.txt", "reward.py", "problems.jsonl"):
        write(name, Path(name).read_text().replace("one", "two").replace("==", "!=").replace("say 7", "say 77"))
        ids.append(job(*CUSTOM, "env.include=words.txt").id)
    assert len(set(ids)) == len(ids)


def test_a_sweep_converts_its_data_once():
    jobs = plan(*CUSTOM, "run.seed=0,1,2", multirun=True).to_train()
    for one in jobs:
        freeze(one, fresh=False)
    (shared,) = (file.parent for file in Path("outputs/.data").glob("*/train.jsonl"))
    assert (shared / "train.jsonl").stat().st_nlink == 1 + len(jobs) == 4
    shutil.rmtree(shared)
    assert len((jobs[0].directory / "env/train.jsonl").read_text().splitlines()) == 36


def test_a_parquet_layout_holds_every_row(monkeypatch):
    layout = Layout("parquet", lambda example: {"prompt": example.messages, "extra": {"index": example.index}})
    monkeypatch.setattr(backends.get("embedded"), "layout", layout)
    monkeypatch.setattr("rlrun.store.data._PARQUET_GROUP_ROWS", 8)
    freeze(frozen := job(*CUSTOM, "env.eval_data=copy"), fresh=False)
    assert parquet.read_table(layout.train(frozen.directory)).to_pylist() == [
        {"prompt": [{"role": "user", "content": f"say {number}"}], "extra": {"index": number}} for number in range(40)
    ]


@pytest.mark.parametrize("name", ["problems.jsonl", "reward.py"])
def test_a_file_that_changes_after_planning_is_not_frozen(name):
    planned = job(*CUSTOM)
    write(name, Path(name).read_text().replace("==", "!=").replace("say 7", "say 77"))
    with pytest.raises(RlrunError, match=f"{name} changed after"):
        freeze(planned, fresh=False)
    assert not list(Path("outputs").glob(".data/*"))


def test_the_frozen_reward_needs_neither_rlrun_nor_its_sources():
    write("lib/weights.txt", "0.25")
    write("lib/scale.py", "WEIGHT = float(open('lib/weights.txt').read())")
    write("reward.py", "from lib.scale import WEIGHT\ndef score(response, answer): return WEIGHT * int(response)")
    overlong = ("rollout.max_response_tokens=10", "algorithm.overlong_fraction=0.4", "algorithm.overlong_penalty=2")
    freeze(frozen := job(*CUSTOM, *overlong, "env.include=[lib]"), fresh=False)
    shutil.rmtree("lib")
    os.remove("reward.py")
    adapter = """if True:
        import json, sys
        sys.path.insert(0, "")
        import rlrun_reward
        problem = json.loads(open("train.jsonl").readline())["problem"]
        print([rlrun_reward.score("4", problem, response_tokens=n).reward for n in (0, 6, 7, 10, 11)])
    """
    printed = subprocess.check_output([sys.executable, "-I", "-S", "-c", adapter], cwd=frozen.directory / "env")
    assert json.loads(printed) == [1, 1, 0.5, -1, -1]


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("env.reward=reward.py:scores", "reward.py has no function scores. Did you mean score?"),
        ("env.reward=gone.py:score", "gone.py, which does not exist"),
        ("env.reward=maths", "Did you mean math?"),
        ("env.include=gone.txt", "gone.txt, which does not exist"),
        ("env.train_data=data/gone.jsonl", "gone.jsonl, which does not exist"),
        ("env.answer_column=gold", "problems.jsonl, line 1, has no column gold"),
        ("env.prompt_template=Solve", "Add {prompt} to it"),
        ("algorithm.prompts_per_step=40", "problems.jsonl has 36 to train on, after 4 held out"),
    ],
)
def test_bad_settings_launch_nothing(train, override, said):
    result = train(*CUSTOM, override)
    assert (result.status, Path("outputs").exists()) == (2, False)
    assert said in " ".join(result.err.split())


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def score(response, answer)\n    return 1", "reward.py, line 1, is not Python"),
        ("def score(response, answer):\n    return 1 / 0", "raised ZeroDivisionError at reward.py, line 2"),
        ("def score(response, answer, row):\n    return row['level']", "raised KeyError at reward.py, line 2: 'level'"),
        ("def score(response, answer):\n    while True: pass", "env.reward_timeout=0.3 seconds, at reward.py, line 2"),
        ("def score(response, answer):\n    pass", "returned None"),
        ("def score(prompt, text, answer):\n    return 1", "Name its parameters from response"),
        ("import helper\ndef score(response, answer):\n    return 1", "env.include=[FILE]"),
        ("def score(response, answer):\n    return len(open('words.txt').read())", "env.include=[FILE]"),
        ("import os\nos._exit(3)\nscore = None", "ended its process with status 3"),
    ],
)
def test_a_launch_tries_the_reward(train, source, said):
    write("helper.py", "")
    write("reward.py", source)
    result = train(*CUSTOM, "env.reward_timeout=0.3")
    assert (result.status, Path("outputs").exists()) == (2, False)
    assert said in " ".join(result.err.split())


def test_an_import_that_the_trial_would_miss_is_named_with_its_fix():
    write("reward.py", f"import json, numpy\ntry: import fast\nexcept ImportError: pass\n{REWARD}")
    write("fast.py", "def check():\n    from tables.units import METRE")
    for name in ("tables/units.py", "json.py", "numpy/notes.txt", "my words.txt"):
        write(name, "")
    found = fixed("not-included", *CUSTOM, "env.include=['my words.txt']")
    assert list(found.fix) == ["env.include=['my words.txt',fast.py,tables]"]
    assert not findings(*CUSTOM, f"backend.variables.PYTHONPATH={Path.cwd()}", code="not-included")


@pytest.mark.parametrize(
    ("line", "init"),
    [
        ("from graders.scale import WEIGHT", None),
        ("from .scale import WEIGHT", None),
        ("from . import scale; WEIGHT = scale.WEIGHT", ""),
        ("from graders import WEIGHT", "from .scale import WEIGHT"),
        ("from graders.scale import WEIGHT", "from graders.main import score"),
    ],
)
def test_a_reward_may_lie_in_a_package(line, init):
    write("graders/main.py", f"{line}\ndef score(response, answer): return WEIGHT")
    write("graders/scale.py", "WEIGHT = 0.25")
    if init is not None:
        write("graders/__init__.py", init)
    in_package = (*CUSTOM, "env.reward=graders/main.py")
    assert findings(*in_package, code="not-included")
    launched = make_plan(Request(overrides=(*in_package, "env.include=[graders]")), use_network=True)
    assert [finding.message for finding in launched.all_findings() if finding.level == "error"] == []
    freeze(frozen := launched.to_train()[0], fresh=False)
    shutil.rmtree("graders")
    with contextlib.closing(Grader(frozen.directory / "env")) as grader:
        assert grader.score("", '["", {}, ""]').score == 0.25


def test_the_reward_is_tried_once_for_a_sweep_and_never_in_a_dry_run(tmp_path):
    write("reward.py", f"def score(response, answer):\n    return open({str(tmp_path / 'calls')!r}, 'a').write('x')")
    request = Request(overrides=(*CUSTOM, "run.seed=0,1,2"), multirun=True)
    make_plan(request)
    assert not Path("calls").exists()
    assert not make_plan(request, use_network=True).is_refused(launching=True)
    assert Path("calls").read_text() == "x" * 4  # The right answer, and three wrong ones.


def test_a_package_that_only_the_image_has_stops_nothing():
    write("reward.py", "import only_in_the_image\n" + REWARD)
    in_image = Request(overrides=(*CUSTOM, "backend.container=docker://image", "backend.python=python3"))
    found = make_plan(in_image, use_network=True).all_findings()
    assert [finding.level for finding in found if "reward" in finding.code] == ["note"]


@pytest.mark.heavy
def test_the_embedded_trainer_learns_a_users_reward_and_reports_its_failures(train):
    write("reward.py", "def score(response, answer):\n    return {'7': 1, '3': float('nan')}.get(response, 0)")
    result = train(*CUSTOM, "run.steps=30", "--json")
    assert result.status == 0
    rows = [json.loads(line) for line in Path(result.json["runs"][0]["dir"], "metrics.jsonl").read_text().splitlines()]
    assert rows[1]["reward"] < 0.2 < 0.5 < rows[-1]["reward"]
    assert rows[-1]["reward_failures"] > 0


def test_a_native_env_stays_native():
    verl = ("model=qwen3_8b", "env=gsm8k", "backend=verl")
    write_site("backends: {verl: {data: {gsm8k: {train_data: /data/train.parquet}}}}")
    for overrides, data in ((verl, "/data/train.parquet"), (HEADLINE, None)):
        env = job(*overrides).run.env
        assert (env.train_data, env.eval_data, env.reward, env.prompt_template) == (data, None, None, None)
    assert "would be ignored" in the_error(*verl, "env.answer_column=gold").message
    assert findings("experiment=nemotron_dapo", "backend=verl", code="env-differs")
    (asked,) = plan(*HEADLINE, "env.reward=math").runs
    assert asked.job.run.env.train_data.startswith("open-r1/")
    assert "langrl-env-config" not in asked.job.run.native_args


HUB = {
    "openai/gsm8k": ("main", {"question": "Q", "answer": "It is 6 x 12 = <<6*12=72>>72.\n#### 72"}),
    "DigitalLearningGmbH/MATH-lighteval": ("default", {"problem": "Q", "solution": r"So $\boxed{72}$.", "level": "1"}),
    "HuggingFaceH4/MATH-500": ("default", {"problem": "Q", "solution": "1 + 1", "answer": "72"}),
    "open-r1/DAPO-Math-17k-Processed": ("all", {"prompt": "Q", "reward_model": {"ground_truth": "72"}}),
    "HuggingFaceH4/aime_2024": ("default", {"id": 60, "problem": "Q", "solution": "1 + 1", "answer": "072"}),
}  # fmt: skip


@pytest.mark.heavy
def test_the_hub_envs_load_through_the_datasets_library(tmp_path, monkeypatch):
    """It takes a folder of a repository's name for that repository."""
    from rlrun.envs.rewards import same_maths

    for name, (config, row) in HUB.items():
        write_rows(f"{name}/rows.jsonl", [row] * 64)
        files = [{"split": split, "path": "rows.jsonl"} for split in ("train", "test")]
        write(f"{name}/README.md", f"---\nconfigs: {json.dumps([{'config_name': config, 'data_files': files}])}\n---\n")
    for name, value in {"XDG_CACHE_HOME": tmp_path / "cache", "HF_HOME": tmp_path / "hf", "HF_HUB_OFFLINE": 1}.items():
        monkeypatch.setenv(name, str(value))
    assert findings("model=tiny", "env=gsm8k", code="will-download")
    site = write_site("offline: true")
    commands = [found.message.partition("with: ")[2] for found in findings("model=tiny", "env=gsm8k", level="needs")]
    assert commands == ["rlrun fetch openai/gsm8k:main:train", "rlrun fetch openai/gsm8k:main:test"]
    subprocess.check_output([sys.executable, "-m", *commands[0].split(), commands[1].split()[-1]])
    assert not findings("model=tiny", "env=gsm8k", level="needs")
    site.unlink()
    launch = """if True:
        from rlrun.plan.planner import Request, make_plan
        for overrides in (["env=gsm8k,math,dapo"], ["env=gsm8k", "env.train_data=nobody/nothing"]):
            plan = make_plan(Request(overrides=["model=tiny", *overrides], multirun=True), use_network=True)
            print([one.code for one in plan.all_findings() if one.level in ("error", "needs")])
    """
    assert subprocess.check_output([sys.executable, "-c", launch], text=True).split() == ["[]", "['missing-data']"]
    for env in ("gsm8k", "math", "dapo"):
        examples = [example for _, example in job("model=tiny", f"env={env}").facts.env.data.examples()]
        assert [example.split for example in examples] == ["train"] * 64 + ["eval"] * 64
        for example in (examples[0], examples[-1]):
            assert example.messages[0]["content"].startswith("Q\n\nThink step by step")
            answer, *_ = json.loads(example.problem)
            assert [same_maths.score(rf"\boxed{{{number}}}", answer) for number in (72, 12)] == [1, 0]
