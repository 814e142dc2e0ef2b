"""A launch downloads on the login node, from a hub that the rig's other nodes cannot reach."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rlrun.probe.downloads import needed_files
from rlrun.probe.hub import Cache
from rlrun.store.launch_spec import shared_paths
from tests.helpers import HEADLINE, findings, job, write, write_site
from tests.launch.cluster import (
    FROM_THE_HUB,
    MODEL_FILES,
    SECRET,
    holders_of,
    in_apptainer,
    megatron_site,
    publish_model,
    starts,
)

pytestmark = pytest.mark.heavy

ON_SLURM = (*FROM_THE_HUB, "launcher=slurm")
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def downloads():
    return sorted(Path("hub/downloads").read_text().split()) if Path("hub/downloads").exists() else []


@pytest.mark.parametrize(
    ("there", "wanted"),
    [
        (["model.safetensors", "pytorch_model.bin", "tf_model.h5", "a.gguf", "README.md"], ["model.safetensors"]),
        (
            [*SHARDS, "model.safetensors.index.json", "consolidated.safetensors", "pytorch_model.bin.index.json"],
            ["model.safetensors.index.json", *SHARDS],
        ),
        (["pytorch_model.bin", "training_args.bin"], ["pytorch_model.bin"]),
    ],
)
def test_one_form_of_the_weights_is_downloaded_and_after_the_rest(there, wanted):
    small = ["chat_template.jinja", "config.json", "merges.txt", "tokenizer.json", "vocab.json"]
    found = needed_files([*there, *small], weights=True)
    assert (sorted(found), found[-1]) == (sorted([*small, *wanted]), wanted[-1])
    assert needed_files([*there, *small], weights=False) == small


def test_a_sweep_downloads_once_before_it_queues_and_a_dry_run_never(slurm, hub):
    publish_model()
    sweep = ("-m", *ON_SLURM, "run.seed=1,2", "launcher.sbatch.export=NONE")
    assert "will-download" in slurm.rlrun("train", *sweep, "--dry-run").out
    assert slurm.rlrun("train", *sweep, "run.save_every=null", "--strict").status == 2
    assert downloads() == []
    runs = slurm.submit(*sweep, "--wait")
    assert [start["model"] for run in runs for start in starts(run["dir"])] == [MODEL_FILES] * 2
    assert downloads() == sorted(MODEL_FILES)


def test_a_gated_model_is_refused_and_with_a_login_reaches_a_container(slurm, hub, monkeypatch):
    publish_model("GATED")
    settings = (*ON_SLURM, *in_apptainer(monkeypatch))
    refused = slurm.rlrun("train", *settings)
    assert (refused.status, "it is gated" in refused.err, slurm.queue()) == (2, True, [])
    write(Cache.of().token, SECRET)
    (run,) = slurm.submit(*settings, "--wait")
    assert [(start["model"], start["token"]) for start in starts(run["dir"])] == [(MODEL_FILES, len(SECRET))]
    assert holders_of(SECRET, "outputs") == []


@pytest.mark.parametrize(("options", "problem"), [("size=16k", "has room for"), ("ro", "Read-only file system")])
def test_a_cache_that_cannot_take_it_is_a_clear_error(slurm, hub, tmp_path, options, problem):
    write(publish_model() / "model.safetensors", "0" * 100_000)
    Path("disk").mkdir()
    slurm.ask("mount", "-t", "tmpfs", "-o", options, "none", tmp_path / "disk")
    try:
        result = slurm.rlrun("train", *ON_SLURM, f"backend.variables.HF_HUB_CACHE={tmp_path}/disk")
    finally:
        slurm.ask("umount", tmp_path / "disk")
    assert (result.status, slurm.queue(), downloads()) == (2, [], [])
    assert problem in result.err
    assert "HF_HOME=FOLDER" in result.err


@pytest.mark.slow
def test_a_frameworks_data_sets_can_be_loaded_on_a_node_afterwards(slurm, hub, monkeypatch):
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    megatron_site()
    shutil.rmtree("data sets")
    held = (*HEADLINE, "launcher.sbatch.hold=true")
    refused = slurm.rlrun("train", *held)
    assert (refused.status, "could not be downloaded" in refused.err, slurm.queue()) == (2, True, [])
    for name in ("BytedTsinghua-SIA/DAPO-Math-17k", "Maxwell-Jia/AIME_2024"):
        write(f"hub/datasets/{name}/train.jsonl", json.dumps({"problem": name}))
    slurm.submit(*held)
    assert findings(*held, code="will-download") == []
    load = "import datasets; print(datasets.load_dataset('Maxwell-Jia/AIME_2024', split='train')[0]['problem'])"
    offline = ("env", "HF_HUB_OFFLINE=1", f"HF_DATASETS_CACHE={Path('data sets').absolute()}")
    assert slurm.call(*offline, sys.executable, "-c", load, host="n1").out == "Maxwell-Jia/AIME_2024\n"


def test_an_offline_site_lacks_a_frameworks_data_sets_until_they_are_prepared():
    megatron_site(offline=True)
    assert findings(*HEADLINE, code="missing-data") == []
    (prepared,) = Path("data sets").glob("Maxwell*/*/*/*")
    prepared.rename(f"{prepared}.incomplete")
    (missing,) = findings(*HEADLINE, code="missing-data")
    assert 'load_dataset("Maxwell-Jia/AIME_2024")' in missing.message


def test_the_cache_is_where_the_libraries_have_it(monkeypatch):
    ask = "from huggingface_hub.constants import *; print(HF_HOME, HF_HUB_CACHE, HF_TOKEN_PATH)"
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.delenv("HF_HOME")
    for name, value in [("XDG_CACHE_HOME", "/x"), ("HF_HOME", "~/h"), ("HUGGINGFACE_HUB_CACHE", "/old")]:
        monkeypatch.setenv(name, value)
        cache = Cache.of()
        theirs = subprocess.check_output([sys.executable, "-c", ask], text=True).split()
        assert theirs == [str(cache.home), str(cache.models), str(cache.token)]


def test_a_cache_that_only_the_nodes_have_is_left_to_them():
    boxed = (*ON_SLURM, "backend.container=image", "backend.python=python3")
    assert os.environ["HF_HOME"] not in shared_paths(job(*boxed, "backend.variables.HF_HOME=/in/the/image").run)
    write_site("launchers: {slurm: {setup: ['export HF_HOME=/scratch/hf']}}")
    assert "backend.variables.HF_HOME" in findings(*boxed, code="cache-in-setup")[0].message


@pytest.mark.parametrize("given", ["cache/snapshots/abc", "links/model"])
def test_a_container_can_follow_the_links_in_a_models_folder(slurm, monkeypatch, tmp_path, given):
    Path("cache/snapshots/abc").mkdir(parents=True)
    for name, content in MODEL_FILES.items():
        write(f"cache/blobs/of-{name}", content)
        Path("cache/snapshots/abc", name).symlink_to(f"../../blobs/of-{name}")
    Path("cache/blobs/of-model.safetensors").rename(write("elsewhere/weights", ""))
    Path("cache/blobs/of-model.safetensors").symlink_to(tmp_path / "elsewhere/weights")
    Path("links").mkdir()
    Path("links/model").symlink_to(tmp_path / "cache/snapshots/abc")
    (run,) = slurm.submit(*FROM_THE_HUB, f"model.path={tmp_path / given}", *in_apptainer(monkeypatch))
    assert [start["model"] for start in starts(run["dir"])] == [MODEL_FILES]
