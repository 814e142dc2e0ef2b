import json
import subprocess

import pytest
import yaml

from rlrun.store.freeze import freeze
from tests.helpers import AWKWARD, HEADLINE, TINY, job, write


def test_the_headline_plan_is_readable(train):
    status, out, _ = train(*HEADLINE, "--dry-run")
    assert status == 0
    for part in (
        "Megatron-RL 0.21.0",
        "2 nodes x 8 H100, as tensor 8 x data 2",
        "1 update a rollout, of 1,024 samples",
    ):
        assert part in out
    for part in (
        "# torchrun, on each of the 2 nodes",
        "torch.distributed.run --nnodes=2 --nproc-per-node=8",
        "--global-batch-size 1024",
        "more: ignored-key, offload",
    ):
        assert part in out


def test_the_printed_command_is_the_planned_one(train):
    python = write(f"{AWKWARD}/python", '#!/bin/sh\nprintf "%s\\n" "$PWD" "$UB_TIMEOUT" "$0" "$@"\n')
    python.chmod(0o755)
    write(
        "conf/experiment/e.yaml",
        "# @package _global_\n" + json.dumps({"backend": {"python": str(python), "checkout": str(python.parent)}}),
    )
    printed = train(*HEADLINE, "experiment=e", "--dry-run").out.split("\n\n")[2]
    received = subprocess.run(["sh", "-c", printed], capture_output=True, text=True, check=True).stdout.splitlines()
    assert received == [str(python.parent), "720", *job(*HEADLINE, "experiment=e").command.argv]


def test_the_json_plan_has_the_promised_fields(train):
    result = train("--json", "model=nemotron5_56b", "--dry-run", "env=gsm8k")
    (run,) = result.json["runs"]
    assert run.keys() >= {"id", "backend", "launcher", "config", "entrypoint", "args", "variables", "findings"}
    assert (run["backend"], run["entrypoint"], run["config"]["env"]["name"]) == ("megatron", "train_rl.py", "gsm8k")
    assert result.json["findings"] == []


def test_a_refused_plan_is_still_printed(train):
    result = train(*HEADLINE, "rollout.max_total_tokens=8191", "--dry-run", "--json")
    assert (result.status, result.json["runs"][0]["findings"][0]["code"]) == (2, "length-not-divisible")


def test_the_fix_in_the_json_removes_its_finding(train):
    arguments = [*TINY, "algorithm.minibatches=3", "--dry-run", "--json"]
    (finding,) = [one for one in train(*arguments).json["runs"][0]["findings"] if one["level"] == "error"]
    assert finding["code"] == "batch-not-divisible"
    result = train(*arguments, *finding["fix"])
    assert result.status == 0
    assert finding["code"] not in [one["code"] for one in result.json["runs"][0]["findings"]]


def test_a_finding_of_the_whole_command_has_a_fix_field(train):
    (finding,) = train("--no-such-flag", "--json").json["findings"]
    assert (finding["code"], finding["fix"]) == ("usage", [])


def test_strict_refuses_on_warnings(train):
    arguments = [*TINY, "algorithm.group_size=1", "--dry-run"]
    assert (train(*arguments).status, train(*arguments, "--strict").status) == (0, 2)


def test_a_sweeps_dry_run_has_a_row_for_each_point(train):
    lines = train("-m", *TINY, "algorithm.group_size=4,8", "--dry-run").out.splitlines()
    assert [line.split()[:2] for line in lines[2:4]] == [[job(*TINY, f"algorithm.group_size={n}").id, n] for n in "48"]


def test_cfg_job_prints_the_config(train):
    arguments = [*TINY, "run.name=${model.name}", "--cfg", "job"]
    assert yaml.safe_load(train(*arguments).out)["run"]["name"] == "${model.name}"
    resolved = yaml.safe_load(train(*arguments, "--resolve").out)
    assert (resolved["run"]["name"], resolved["optim"]["adam_eps"]) == ("tiny", 1e-8)
    assert len(list(yaml.safe_load_all(train("-m", "run.seed=1,2", "--cfg", "job").out))) == 2


@pytest.mark.parametrize("overrides", [TINY, HEADLINE])
def test_a_printed_config_is_an_experiment_file(train, overrides):
    printed = train(*overrides, "algorithm.group_size=4", "--cfg", "job").out
    write("conf/experiment/saved.yaml", f"# @package _global_\n{printed}")
    assert job(*overrides, "experiment=saved").id == job(*overrides, "algorithm.group_size=4").id


def test_help_and_list_show_the_options_and_the_users_own(rlrun):
    write("mine/model/own.yaml", "# My model.\npath: org/own")
    assert " own," in rlrun("train", "--help", "--config-dir", "mine").out
    assert ["model=own", "My", "model."] in [
        line.split() for line in rlrun("list", "--config-dir", "mine").out.splitlines()
    ]
    assert rlrun("list", "backend", "--json").json == {"backend": ["embedded", "megatron", "skyrl", "slime", "verl"]}
    assert "Did you mean model?" in rlrun("list", "models").err
    assert "Did you mean train?" in rlrun("trian").err


def test_a_damaged_run_does_not_hide_the_others(rlrun):
    jobs = [job(*TINY, f"run.seed={seed}") for seed in range(3)]
    for one in jobs:
        freeze(one, fresh=False)
    (jobs[0].directory / "run.json").write_text("{")
    (jobs[1].directory / "run.json").write_text('{"format_version": 99}')
    status = rlrun("status", "--json").json
    assert [(run["id"], run["state"]) for run in status["runs"]] == [(jobs[2].id, "pending")]
    assert {finding["code"] for finding in status["findings"]} == {"damaged-run-folder", "newer-run-folder"}


def test_a_plan_s_first_screen_has_what_is_wrong_and_folds_the_routine_notes(train):
    first = train(*HEADLINE, "--dry-run").out.partition("# torchrun")[0]
    assert (len(first.splitlines()) <= 24, "missing-path" in first, "clamp-has-no-effect  With" in first) == (True,) * 3
    (run,) = train(*HEADLINE, "--dry-run", "--json").json["runs"]
    every = train(*HEADLINE, "--dry-run", "--notes").out
    assert all(finding["code"] in first and finding["message"] in every for finding in run["findings"])
    assert "Nothing in Megatron reads" not in first
    assert "Nothing in Megatron reads" in train(*HEADLINE, "native.megatron.inference-max-requests=4", "--dry-run").out
