from pathlib import Path

import pytest

from rlrun.config.yaml_file import read_yaml
from tests.helpers import ROOT, job, the_error, write

CLEAN = """\
# @package _global_
defaults:
  - override /model: tiny
# a café's settings
run:
  name: café
optim:
  lr: 1e-5
"""

SAVED_AS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "no last newline": CLEAN.rstrip().encode(),
    "trailing spaces": CLEAN.replace("\n", "  \n").encode(),
    "trailing tabs": CLEAN.replace("\n", "\t\n").encode(),
    "comment first": f"# My experiment\n\n{CLEAN}".encode(),
    "document markers": f"---\n{CLEAN}...\n".encode(),
    "pasted from a page": CLEAN.replace("  ", "\xa0\xa0").replace(": ", ":\xa0").encode(),
    "empty section": f"{CLEAN}rollout:\n  # top_p: 0.9\n".encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_means_the_same_however_it_was_saved(form):
    write("conf/experiment/e.yaml", "")
    Path("conf/experiment/e.yaml").write_bytes(SAVED_AS[form])
    run = job("experiment=e").run
    assert (run.model.name, run.run.name, run.optim.lr) == ("tiny", "café", 1e-5)


@pytest.mark.parametrize("encoding", ["gbk", "cp1252", "utf-16"])
def test_no_encoding_is_guessed(encoding):
    write("conf/experiment/e.yaml", "").write_bytes(CLEAN.encode(encoding))
    assert "is not UTF-8" in the_error("experiment=e").message


@pytest.mark.parametrize(
    ("first", "line", "limit"),
    [
        ("a0: &a0 [x]", lambda n: f"a{n}: &a{n} [{','.join([f'*a{n - 1}'] * 9)}]", "10,000 values"),
        ("a0: &a0 {x: 1}", lambda n: f"a{n}: &a{n} {{<<: [{','.join([f'*a{n - 1}'] * 9)}]}}", "10,000 values"),
        ("A0: x", lambda n: f"A{n}: " + f"${{env.variables.A{n - 1}}}" * 9, "100,000 characters"),
        ("A0: ''", lambda n: f"A{n}: " + f"${{.A{n - 1}}}" * 9, "100,000 characters"),
    ],
)
def test_a_file_that_expands_without_end_is_refused_by_a_limit(first, line, limit):
    write("conf/experiment/e.yaml", "\n".join(["# @package env.variables", first, *map(line, range(1, 12))]))
    assert limit in the_error("experiment=e").message


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "---\n"])
def test_an_empty_file_sets_nothing(text):
    write("conf/experiment/e.yaml", text)
    assert job("experiment=e").id == job().id


def test_what_only_looks_like_a_number_stays_text():
    write(
        "conf/experiment/e.yaml",
        "# @package _global_\nbackend:\n  variables: {A: 010, B: &time 4:00:00, C: *time, D: 10}",
    )
    assert job("experiment=e").run.backend.variables == {"A": "010", "B": "4:00:00", "C": "4:00:00", "D": "10"}


def test_a_number_may_be_quoted_or_have_leading_zeros():
    write("conf/experiment/e.yaml", "# @package _global_\nrun: {seed: 010, steps: '1200'}")
    run = job("experiment=e").run.run
    assert (run.seed, run.steps) == (10, 1200)


def test_the_built_in_files_read_the_same_by_their_faster_way():
    files = [file for folder in ("conf", "launchers", "sweeps") for file in (ROOT / folder).rglob("*.yaml")]
    assert files
    for file in files:
        assert repr(read_yaml(file, is_built_in=True)) == repr(read_yaml(file)), file
