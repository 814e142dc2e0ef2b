import sys

import pyarrow
import pytest
from pyarrow import parquet

from tests.helpers import findings, fixed, the_error, write, write_site

SLIME = ("model=qwen3_4b", "env=gsm8k", "backend=slime")
ROW = '{"prompt": "1 + 1?", "label": "2"}\n'


@pytest.fixture
def site():
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        weights = write(f"weights/{name}", "{}").parent
    rows = write("rows.jsonl", ROW * 64)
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


def test_a_table_in_verls_layout_is_refused_for_its_nested_answer(site):
    rows = [{"prompt": [{"role": "user", "content": "1 + 1?"}], "reward_model": {"ground_truth": "2"}}] * 64
    parquet.write_table(pyarrow.Table.from_pylist(rows), "verl.parquet")
    message = the_error(*SLIME, "env.train_data=verl.parquet").message
    assert "row 1, has no field label" in message
    assert "no nested field" in message
    assert "not a whole Parquet file" in the_error(*SLIME, f"env.train_data={write('torn.parquet', 'PAR1')}").message


def test_fewer_rows_than_a_step_takes(site):
    fixed("too-few-prompts", *SLIME, f"env.train_data={write('few.jsonl', ROW * 16)}")
    assert not findings(*SLIME, "env.eval_data=few.jsonl", code="too-few-prompts")


def test_a_slice_of_a_file_is_refused_for_what_it_is(site):
    assert "no slice" in fixed("bad-data", *SLIME, "env.train_data='rows.jsonl@[0:-8]'").message


def test_a_model_that_takes_images_needs_chats(site):
    untemplated = (*SLIME, "native.slime.apply-chat-template=false")
    assert not findings(*untemplated, level="error")
    write("weights/preprocessor_config.json", "{}")
    assert "list of messages" in fixed("bad-data", *untemplated).message


def test_a_file_that_a_flag_names_is_looked_for_in_the_checkout(site):
    assert missing("native.slime.sglang-config=engines.yaml") == {"native.slime.sglang-config"}
    write("slime/engines.yaml", "")
    assert missing("native.slime.sglang-config=engines.yaml") == set()
