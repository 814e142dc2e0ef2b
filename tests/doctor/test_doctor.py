"""The doctor and --deep, on a small stand-in framework. Each backend's tests ask the real one."""

import json
import os
import shlex
import sys

import psutil
import pytest

from rlrun import backends
from tests.helpers import TINY, alive, findings, job, plan, write, write_site

VERL = ("model=qwen3_0_6b", "backend=verl", "env=pick", "hardware=1x8h100", "rollout.thinking=null")
INSPECTOR = """
    import os

    def describe(install):
        import stand_in
        return {"version": stand_in.VERSION, "tables": {"seen": install}, "sources": [stand_in.__file__]}

    def parse(case):
        import stand_in
        with open(os.environ["STARTS"], "a") as file:
            print(os.getpid(), file=file)
        return stand_in.parse(case["args"])
"""


@pytest.fixture
def framework(monkeypatch, tmp_path):
    backend = backends.get("verl")
    monkeypatch.setattr(backend, "inspector", write("inspector/asker.py", INSPECTOR))
    monkeypatch.setattr(backend, "check", lambda run, facts: ())  # It would not know these tables.
    monkeypatch.setenv("STARTS", str(tmp_path / "starts"))

    def install(source, **more):
        folder = write("my fork/stand_in.py", source).parent
        settings = {"python": sys.executable, "variables": {"PYTHONPATH": str(folder)}}
        write_site(json.dumps({"backends": {"verl": settings | more}, "run": {"secrets": ["JUDGE"]}}))

    monkeypatch.setenv("JUDGE", "hunter2hunter2")
    return install


@pytest.fixture
def no_schedulers(monkeypatch):
    monkeypatch.setenv("PATH", "")
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)


def codes(result):
    return [finding["code"] for finding in result.json["findings"]]


def test_a_laptop_with_no_site_file_is_well(rlrun, no_schedulers):
    result = rlrun("doctor")
    assert (result.status, result.out.endswith("Nothing is amiss.\n"), os.listdir()) == (0, True, [])


def test_all_that_is_wrong_with_a_site_is_told_at_once(rlrun, no_schedulers):
    write("taken", "")
    write_site("""
        offline: true
        run: {root: ../../taken/runs, secrets: [NOT_EXPORTED]}
        launchers: {slurm: {account: a}, ray: {token_file: t}}
        backends:
          verl: {python: /no/python, data: {gsm8k: {train_data: /no/rows.parquet}}}
        models:
          qwen3_8b: {path: nobody/no-model}
          mine: {megatron_checkpoint: /no/checkpoint}
        values: {data_root: /no/root, label: text}
    """)
    result = rlrun("doctor", "--json")
    failed = {check["subject"]: check["findings"][0]["code"] for check in result.json["checks"] if not check["ok"]}
    assert (result.status, failed) == (
        1,
        {
            "run root": "unwritable-root",
            "variables": "missing-secret",
            "models.qwen3_8b": "missing-model",
            "models.mine": "missing-path",
            "backends.verl.data.gsm8k": "missing-path",
            "values.data_root": "missing-path",
            "SLURM": "missing-program",
            "Ray": "missing-address",
            "verl": "missing-path",
        },
    )


def test_the_keys_are_kept_until_their_file_changes_and_leave_the_id_alone(rlrun, framework):
    framework("VERSION = '0.9.2.dev0'")
    before = job(*VERL)
    result = rlrun("doctor", "verl", "--json")
    assert (result.status, codes(result), before.run.installed) == (0, ["unverified-version"], None)
    after = job(*VERL)
    assert after.run.installed.tables == {"seen": {"version": "0.9.1", "checkout": None}}
    assert (after.id, job(*VERL, "backend.python=python3").run.installed) == (before.id, None)
    framework("VERSION = '0.9.3'")
    assert job(*VERL).run.installed is None


@pytest.mark.parametrize(
    ("source", "status", "code", "words"),
    [
        ("import absent", 1, "broken-install", "No module named 'absent'"),
        ("import os; os.write(2, os.environb[b'JUDGE']); os._exit(7)", 1, "broken-install", "status 7: [secret]"),
    ],
)
def test_an_install_that_is_not_what_the_site_says(rlrun, framework, source, status, code, words):
    framework(source)
    result = rlrun("doctor", "verl", "--json")
    assert (result.status, codes(result), words in result.out) == (status, [code], True)
    assert "Nothing is amiss" not in rlrun("doctor", "verl").out


def test_an_unset_version_is_the_installs_and_a_listed_one_must_be(rlrun, framework):
    framework("VERSION = '0.4.1'")
    assert (codes(rlrun("doctor", "verl", "--json")), job(*VERL).run.installed.version) == ([], "0.4.1")
    framework("VERSION = '0.4.1'", versions={"0.9.1": {}})
    result = rlrun("doctor", "verl", "--json")
    assert (result.status, codes(result), "lists it as 0.9.1" in result.out) == (0, ["other-dialect"], True)


def test_a_pyxis_image_is_left_to_the_job(rlrun, framework):
    framework("", container="verl:latest")
    result = rlrun("doctor", "verl", "--json")
    assert (result.status, codes(result), "each job checks" in result.out) == (0, ["install-not-read"], True)


def test_a_process_that_the_framework_leaves_behind_is_not_waited_for(rlrun, framework, tmp_path):
    framework(f"""
        import pathlib, subprocess, sys
        left = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(500)"])
        pathlib.Path("{tmp_path}/left").write_text(str(left.pid))
        VERSION = "0.9.1"
    """)
    assert rlrun("doctor", "verl").status == 0
    left = psutil.Process(int((tmp_path / "left").read_text()))
    assert alive([left])
    left.kill()


def test_deep_asks_about_a_whole_sweep_in_one_process(train, framework):
    framework("""
        import argparse, faulthandler
        faulthandler.enable()
        def parse(args):
            assert "actor_rollout_ref.rollout.n=2" not in args
            if "actor_rollout_ref.rollout.n=4" in args:
                argparse.ArgumentParser("fork").error("four is too few")
            if "actor_rollout_ref.rollout.n=6" in args:
                import a_gpu_library
            return ["It ignores n"] * ("actor_rollout_ref.rollout.n=8" in args)
    """)
    result = train("-m", *VERL, "algorithm.group_size=2,4,6,8,16", "--dry-run", "--deep", "--json")
    said = [
        {one["code"]: one["message"] for one in run["findings"] if "deep" in one["code"] or "framework" in one["code"]}
        for run in result.json["runs"]
    ]
    assert [list(one) for one in said] == [
        ["refused-by-framework"],
        ["refused-by-framework"],
        ["deep-not-run"],
        ["ignored-by-framework", "deep-passed"],
        ["deep-passed"],
    ]
    assert 'n=2" not in args (stand_in.py, line 4)' in said[0]["refused-by-framework"]
    assert "four is too few" in said[1]["refused-by-framework"]
    with open("starts") as starts:
        assert (result.status, len(set(starts))) == (2, 1)


def test_deep_says_when_it_cannot_ask(framework):
    assert findings(*VERL, deep=True, code="deep-not-run", level="warning")
    assert findings(*TINY, deep=True, code="deep-not-run", level="note")
    framework("", container="/images/verl.sqsh")
    (finding,) = findings(*VERL, "launcher=slurm", deep=True, code="deep-not-run")
    assert "only in a SLURM job" in finding.message


def test_an_offline_site_needs_its_models_in_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    online = job("model=hf", "model.path=some/model")
    write_site("offline: true")
    (finding,) = findings("model=hf", "model.path=some/model", level="needs")
    assert shlex.split(finding.message.partition("with: ")[2]) == ["hf", "download", "some/model"]
    write("hf/hub/models--some--model/refs/main", "abc")
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        write(f"hf/hub/models--some--model/snapshots/abc/{name}", "{}")
    cached = plan("model=hf", "model.path=some/model")
    assert not cached.is_refused(launching=True)
    assert (cached.runs[0].job.id, cached.runs[0].job.command.variables["HF_HUB_OFFLINE"]) == (online.id, "1")
