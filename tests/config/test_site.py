import re
from pathlib import Path

import pytest

from rlrun.config.site import site_path
from tests.helpers import HEADLINE, findings, job, the_error, write, write_site


def test_init_writes_a_file_that_sets_nothing_and_never_overwrites(rlrun):
    before = job(*HEADLINE).run
    assert rlrun("init").status == 0
    assert job(*HEADLINE).run == before
    site_path().write_text("run: {root: /mine}")
    assert rlrun("init").status == 2
    assert site_path().read_text() == "run: {root: /mine}"


def test_each_line_of_the_template_works_once_uncommented(rlrun):
    rlrun("init")
    site_path().write_text(re.sub(r'(?m)^( +)# ([\w".]+: )', r"\1\2", site_path().read_text()))
    run = job(*HEADLINE).run
    assert run.run.root == "/scratch/me/rlrun"
    assert run.backend.checkout == "/opt/Megatron-LM-0.21"
    assert run.backend.variables["NCCL_SOCKET_IFNAME"] == "eth0"
    assert run.backend.variables["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"
    assert run.model.megatron_checkpoint == "/models/nemotron5_56b/megatron"
    assert job(*HEADLINE, "backend.version=0.20.1").run.backend.checkout == "/opt/Megatron-LM"
    assert job().run.model.path == "/models/SmolLM2-135M-Instruct"


def test_rlrun_site_names_another_file_and_paths_start_from_it(monkeypatch):
    monkeypatch.setenv("RLRUN_SITE", "cluster/site.yaml")
    assert the_error().code == "no-site-file"
    monkeypatch.setenv("TEAM", "rl")
    write("cluster/site.yaml", "run:\n  root: runs/${oc.env:TEAM}")
    assert job().run.run.root == str(Path("cluster/runs/rl").absolute())


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("backend: {}", "Did you mean backends?"),
        ("backends: {megatrn: {python: x}}", "Did you mean megatron?"),
        ("backends: {megatron: {chekout: x}}", "Did you mean backends.megatron.checkout?"),
        ("models: {tiny: /a/path}", "must be a section"),
        ("run: {root: $SCRATCH/runs}", "${oc.env:SCRATCH}/runs"),
        ("run: {root: [", "not valid YAML"),
        ("backends: {megatron: {variables: {HF_TOKEN: hunter2}}}", "secret"),
    ],
)
def test_a_bad_site_file_is_named(text, part):
    path = write_site(text)
    message = the_error().message
    assert part in message
    assert str(path) in message
    assert "hunter2" not in message


def test_a_site_path_that_replaces_other_weights_is_not_silent():
    write_site("models: {smollm2_135m: {path: /site/copy}, own: {path: /site/own}}")
    write("conf/model/tuned.yaml", "defaults: [smollm2_135m, _self_]\npath: org/tuned")
    write("conf/model/own.yaml", "path: org/own")
    assert findings("model=tuned", code="site-replaces-path")
    assert not findings("model=own", code="site-replaces-path")
    assert job("model=own").run.model.path == "/site/own"


def test_a_version_needs_no_quotes():
    write_site("backends: {megatron: {versions: {0.20: {checkout: /old}}}}")
    assert job(*HEADLINE, "backend.version=0.20").run.backend.checkout == "/old"
