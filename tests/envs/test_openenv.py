"""`env.interaction=URL`, against OpenEnv's own server."""

import socket
import subprocess

import pytest

from rlrun.runtime.metrics import read_rows
from tests.helpers import RIGS, ROOT, require_rig

pytestmark = pytest.mark.heavy
SESSIONS = 3
SMALL = ("model=tiny", "algorithm.prompts_per_step=2", "algorithm.group_size=4", "rollout.max_response_tokens=64")


@pytest.fixture(scope="module")
def interaction():
    rig = ROOT / ".rigs" / "agents"
    require_rig((rig / ".installed").exists(), "OpenEnv is not installed: run `make rigs`")
    with socket.create_server(("127.0.0.1", 0)) as own:
        command = [rig / "bin" / "python", RIGS / "openenv_server.py", str(own.fileno()), str(SESSIONS)]
        server = subprocess.Popen(command, pass_fds=[own.fileno()])
        yield f"env.interaction=http://127.0.0.1:{own.getsockname()[1]}"
    server.kill()
    server.wait()


def played(rlrun, interaction, *replies):
    return rlrun("try", "model=tiny", interaction, "--json", *(f"--response={reply}" for reply in replies)).json


def test_a_session_keeps_its_state_and_answers_a_bad_action_with_the_error(rlrun, interaction):
    tried = played(rlrun, interaction, "1", "many", 'So: {"amount": 2}', "never read")
    (trial,) = tried["trials"]
    said = [one["content"] for one in trial["messages"] if one["role"] == "user"]
    assert said[0].startswith("Reply with only the amount: {")
    assert said[0].endswith('{"total": 0, "goal": 3}')  # The first row's seed is 112.
    assert said[2].startswith("Error: amount: Input should be a valid integer")
    assert [said[1], said[3]] == ['{"total": 1, "goal": 3}', '{"total": 3, "goal": 3}']
    assert (trial["score"], trial["parts"], trial["finish"], tried["findings"]) == (
        1,
        {"invalid_actions": 1},
        "stop",
        [],
    )


def test_an_error_in_the_server_fails_the_episode(rlrun, interaction):
    (trial,) = played(rlrun, interaction, "13")["trials"]
    assert (trial["score"], trial["finish"], trial["failure"].endswith("unlucky")) == (None, "error", True)


def test_a_launch_is_refused_beyond_the_servers_sessions_and_trains_within_them(train, interaction):
    command = (*SMALL, interaction, "rollout.max_turns=2", "run.steps=2", "run.eval_every=null", "--json")
    refused = train(*command).json
    (finding,) = [one for one in (*refused["findings"], *refused["runs"][0]["findings"]) if one["level"] == "error"]
    assert (finding["code"], finding["fix"]) == ("too-few-sessions", [f"env.max_episodes={SESSIONS}"])
    (run,) = train(*command, *finding["fix"]).json["runs"]
    rows = read_rows(ROOT / run["dir"])
    assert (run["state"], [row.get("reward_failures") for row in rows]) == ("done", [None] * 3)
    assert rows[1]["reward/invalid_actions"] > 0


def test_a_server_that_is_down_is_refused(rlrun):
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        (finding,) = played(rlrun, f"env.interaction=http://127.0.0.1:{own.getsockname()[1]}")["findings"][-1:]
    assert (finding["level"], finding["code"], "refused" in finding["message"]) == ("error", "bad-env", True)
