import json

import pytest

from tests.helpers import TINY, findings, fixed, the_error, write
from tests.store.saving import stored


@pytest.mark.parametrize(
    ("kept_by", "lost", "chosen"),
    [
        ("run.keep_every=4", "at 4, 8.", "run.keep_every=null"),
        ("run.keep_checkpoints=null", "at 2, 4, 6, 8.", "run.keep_checkpoints=2"),
        ("run.keep_checkpoints=3", "at 4.", "run.keep_checkpoints=2"),
    ],
)
def test_extending_without_the_key_that_kept_checkpoints_is_refused(kept_by, lost, chosen):
    stored(kept_by, saved=(2, 4, 6, 8))
    message = fixed("would-prune", *TINY, "run.steps=10").message
    assert f"{lost} Use {kept_by}, or {chosen} to delete them" in message
    assert not findings(*TINY, "run.steps=10", chosen)
    assert not findings(*TINY, "run.steps=10", fresh=True)
    assert not findings(*TINY, "run.steps=8")


def test_a_key_that_has_kept_nothing_may_be_left_out():
    stored("run.keep_every=100", "run.keep_checkpoints=1")
    assert not findings(*TINY, "run.steps=10")


def test_a_newer_record_is_not_written_over_and_a_damaged_one_is():
    file = stored() / "run.json"
    write(file, json.dumps(json.loads(file.read_text()) | {"format_version": 2}))
    assert the_error(*TINY, "run.steps=4").code == "newer-run-folder"
    write(file, "{")
    assert not findings(*TINY, "run.steps=4")
