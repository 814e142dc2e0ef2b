import sys

import pytest

from tests.helpers import findings, the_error, write, write_site

SLIME = ("model=qwen3_4b", "env=gsm8k", "backend=slime")
ROW = '{"prompt": "1 + 1?", "label": "2"}\n'


@pytest.fixture
def site():
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        weights = write(f"weights/{name}", "{}").parent
    rows = write("rows.jsonl", ROW)
    write_site(f"""
        backends:
          slime:
            python: {sys.executable}
            checkout: {write("slime/train.py", "").parent}
            data: {{gsm8k: {{train_data: {rows}, eval_data: {rows}}}}}
        models:
          qwen3_4b: {{path: {weights}}}
        values:
          megatron_checkout: {write("Megatron-LM/megatron/training/__init__.py", "").parents[2]}
    """)


def missing(*overrides):
    found = findings(*SLIME, *overrides, level="needs")
    return {finding.keys[0] for finding in found if finding.code != "missing-gpus"}


def test_without_a_site_file_each_missing_part_is_listed():
    paths = {"backend.python", "backend.checkout", "site.megatron_checkout", "model.path"}
    assert missing("env=copy") == paths
    assert missing("env.reward=null") == paths | {"env.train_data", "env.eval_data"}
    assert missing("env.reward=null", "run.eval_every=null") == paths | {"env.train_data"}


@pytest.mark.parametrize(
    ("overrides", "keys"),
    [
        ("", set()),
        ("backend.entrypoint=fork.py", {"backend.checkout"}),
        ("site.megatron_checkout=/nowhere", {"backend.variables.PYTHONPATH"}),
        ("model.path=Qwen/Qwen3-4B", {"model.path"}),
        ("model.path=Qwen/Qwen3-4B model.megatron_checkpoint=weights", set()),
    ],
)
def test_with_a_site_file_only_what_is_wrong_is_listed(site, overrides, keys):
    assert missing(*overrides.split()) == keys


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("rows.csv", ROW, "only a .jsonl or .parquet file"),
        ("bad.jsonl", ROW + '{"prompt": "2 + 2?"\n', "bad.jsonl, line 2, is not JSON"),
        ("bad.jsonl", ROW + '{"prompt": "2 + 2?", "labels": "4"}', "Did you mean native.slime.label-key=labels?"),
    ],
)
def test_rows_that_slime_would_skip_or_fail_on_are_refused(site, name, text, words):
    assert words in the_error(*SLIME, f"env.eval_data={write(name, text)}").message
