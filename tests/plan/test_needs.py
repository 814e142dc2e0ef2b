import http.server
import json
import os
import socket
import subprocess
import threading
from pathlib import Path

import pytest

from rlrun.probe.needs import Extra
from tests.helpers import HEADLINE, TINY, TRAIN, findings, write


def test_the_headline_says_what_is_missing_and_launches_nothing(train, no_gpus):
    status, out, err = train(*HEADLINE, "launcher=local")
    assert (status, out) == (2, "")
    for part in ("backends.megatron.python", "backends.megatron.checkout", "rlrun init", "2 nodes x 8 GPUs"):
        assert part in err
    assert "models.nemotron5_56b.megatron_checkpoint" in err
    assert os.listdir() == []


def test_a_dry_run_lists_needs_with_placeholders_and_exits_0(train):
    result = train(*HEADLINE, "--dry-run", "--json")
    (run,) = result.json["runs"]
    assert result.status == 0
    assert "<model.megatron_checkpoint>" in run["args"]
    assert "needs" in {finding["level"] for finding in run["findings"]}
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("override", "part"),
    [
        ("model.path=/no/such/folder", "is not a folder"),
        ("model.path=half", "has no weights and no tokenizer"),
        ("model.path=adapter", "holds a LoRA adapter"),
        ("backend.python=/no/python", "cannot be run"),
        ("hardware=1gpu", "has 0 CUDA GPUs"),
        ("run.root=half/config.json/runs", "not a folder that you can write to"),
    ],
)
def test_a_missing_thing_is_named(no_gpus, override, part):
    write("half/config.json", "{}")
    write("adapter/adapter_config.json", "{}")
    (found,) = findings(override, level="needs")
    assert part in found.message


def test_a_missing_extra_gives_the_install_command():
    found = Extra("embedded", ("json", "no_such_module")).check(use_network=False)
    assert "no_such_module must be installed" in found.message
    assert "pip install '.[embedded]'" in found.message


@pytest.fixture
def empty_hub():
    class NotFound(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), NotFound) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def train_with_hub(**variables):
    env = {**os.environ, "HF_HUB_CACHE": str(Path("cache").absolute()), "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
    result = subprocess.run(TRAIN, env=env | variables, capture_output=True, text=True)
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    assert "train model=tiny env=copy" in result.stderr
    assert not Path("outputs").exists()
    return result.stderr


def test_no_such_model_is_a_clear_message(empty_hub):
    assert "the hub has no such model" in train_with_hub(HF_ENDPOINT=empty_hub)


def test_no_network_is_a_clear_message():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "cannot be reached" in train_with_hub(HF_ENDPOINT=f"http://127.0.0.1:{deaf.getsockname()[1]}")
    assert "HF_HUB_OFFLINE" in train_with_hub(HF_HUB_OFFLINE="1")


@pytest.mark.parametrize("overrides", [(), TINY, HEADLINE, ("-m", "run.seed=1,2")])
def test_planning_never_imports_torch(overrides):
    result = subprocess.run(
        [*TRAIN, *overrides, "--dry-run"],
        env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "hydra" in imported
    assert not imported & {"torch", "transformers", "peft", "numpy"}


@pytest.mark.parametrize("damage", ["absent", "link to nothing", "Git LFS pointer", None])
def test_a_model_that_was_copied_in_part_is_missing(damage):
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for name in ("config.json", "tokenizer.json", *shards):
        last = write(f"copy/{name}", "{}")
    write("copy/model.safetensors.index.json", json.dumps({"weight_map": dict(zip("ab", shards, strict=True))}))
    write("copy/pytorch_model.bin.index.json", json.dumps({"weight_map": {"a": "never-fetched.bin"}}))
    if damage:
        last.unlink()
    if damage == "link to nothing":
        last.symlink_to("../blobs/abc")
    if damage == "Git LFS pointer":
        last.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 9\n")
    found = findings("model=hf", f"model.path={last.parent}", code="missing-model")
    assert [shards[1] in finding.message for finding in found] == [True] * bool(damage)
