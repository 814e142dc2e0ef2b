from pathlib import Path

import pytest

from tests.helpers import job
from tests.importer.examples import SLIME, VERL
from tests.importer.test_command import EXPERIMENT, imported, messages

__all__ = ["imported"]


@pytest.mark.parametrize("placeholder", ["TO_BE_FILLED", "your-api-key-here", "xxxxxxxxxx", "ChangeMe", "<fill in>"])
@pytest.mark.parametrize(("start", "more"), [("export WANDB_API_KEY='{}'", ""), ("", "--wandb-key '{}'")])
def test_a_placeholder_for_a_secret_does_not_spread(imported, placeholder, start, more):
    body = SLIME.replace('"$@"', f"{more.format(placeholder)} --wandb-group '{placeholder}'")
    result = imported(f"{start.format(placeholder)}\nexport TEAM='{placeholder}'\n{body}")
    run = job("experiment=train").run
    assert (list(run.run.secrets), run.variables["TEAM"]) == (["WANDB_API_KEY"], placeholder)
    assert result["script_args"][0][-2:] == ["--wandb-group", placeholder]
    assert not messages(result, "secret-in-script")


@pytest.mark.parametrize("secret", ["correcthorse", "your_Zq81xPw93kLm", "xxxx4417xxxx", "my-secret-key", "<Zq81xPw9>"])
def test_a_secret_that_is_used_again_is_still_hidden(imported, secret):
    body = SLIME.replace('"$@"', f"--wandb-group 'a-{secret}'")
    result = imported(f"export DB_PASSWORD='{secret}' TEAM='{secret}'\n{body}")
    assert secret not in str(result) + EXPERIMENT.read_text()


@pytest.mark.parametrize("written", ['--hf-checkpoint ""', "--hf-checkpoint=", "${WEIGHTS[@]}", '"${WEIGHTS[@]}"'])
def test_an_empty_value_is_left_to_fill_in(imported, written):
    result = imported('WEIGHTS=(--hf-checkpoint "")\n' + SLIME.replace("--hf-checkpoint /models/small", written))
    assert [value["key"] for value in result["to_fill"]] == ["model.path"]
    assert "hf-checkpoint" not in EXPERIMENT.read_text()


def test_a_number_that_is_dropped_is_not_true(imported):
    result = imported("N=\n" + SLIME.replace("--num-rollout 300", "--num-rollout $N"))
    assert [value["key"] for value in result["to_fill"]] == ["run.steps"]


@pytest.mark.parametrize("last", ["9", "$((3 * 3))"])
def test_an_argument_given_twice_has_its_places_in_order(imported, last):
    body = VERL.replace("trainer.total_epochs=3", "$FIRST $LAST")
    result = imported(f'LAST="trainer.total_epochs={last}"\nFIRST="trainer.total_epochs=5"\n{body}')
    assert "as 5 (train.sh:2), then as 9 (train.sh:1)" in messages(result, "given-twice")[0]


def test_an_argument_given_in_the_command_and_then_by_a_variable(imported):
    result = imported('MORE="trainer.total_epochs=9"\n' + VERL.replace('"$@"', "\\\n $MORE"))
    last = Path("train.sh").read_text().count("\n") - 1
    assert f"as 3 (train.sh:{last}), then as 9 (train.sh:1)" in messages(result, "given-twice")[0]
