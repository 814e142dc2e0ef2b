"""One detector serves the config, the importer and the logs."""

import random
import string

import pytest

from rlrun.runtime.secrets import is_secret, masked
from tests.helpers import TINY, findings, job, typed, write_site

KEY = "sk-proj-" + "a1B2c3D4" * 4
SECRETS = [
    *((name, "hunter2") for name in ("OPENAI_API_KEY_JUDGE", "GITHUB_PAT", "DB_PASS", "JUDGE_TOKEN", "HF_TOKEN_2")),
    *(("JUDGE", value) for value in (KEY, "AKIA" + "A1" * 8, "postgres://me:hunter2@db.invalid/x")),
    ("JUDGE_KEY_2", "9f8e7d6c5b4a39281706"),
]
INSIDE_TEXT = [
    "Authorization: Bearer hunter2",
    '{"Authorization": "Basic aHVudGVyMg=="}',
    "https://judge.invalid/v1?model=a&api_key=hunter2",
    "judge --token hunter2 --port 80",
]
SETTINGS = [
    *(("EOS_TOKEN", value) for value in ("</s>", "151645", "END")),
    *(("SORT_KEY", "length"), ("INPUT_KEY", "prompt"), ("MAX_TOKENS", "8"), ("PASS_AT_K", "8"), ("NUM_PASS", "2")),
    *(("TOKENIZERS_PARALLELISM", "false"), ("API_KEY_FILE", "/keys/judge"), ("HF_TOKEN_PATH", "/keys/hub")),
    ("GOOGLE_APPLICATION_CREDENTIALS", "/keys/service.json"),
    ("JUDGE_URL", "https://judge.invalid/v1?key=accuracy&max_tokens=8"),
]


@pytest.mark.parametrize(("name", "value"), [*SECRETS, *(("HEADERS", text) for text in INSIDE_TEXT)])
def test_a_secret_is_refused_and_not_repeated(train, name, value):
    result = train(*TINY, typed(f"env.variables.{name}", value), "--dry-run", "--json")
    assert [finding["code"] for finding in result.json["findings"]] == ["secret-in-config"]
    assert value not in result.out + result.err
    assert is_secret(name, value) or masked(value, "*") != value


@pytest.mark.parametrize(("name", "value"), SETTINGS)
def test_a_setting_with_a_similar_name_passes(name, value):
    assert job(*TINY, typed(f"env.variables.{name}", value)).run.env.variables == {name: value}


@pytest.mark.parametrize("prompt", ["Reply as KEY: VALUE", "End with PASSWORD: your guess", "The bearer of 2 tokens"])
def test_a_prompt_is_not_taken_for_a_secret(prompt):
    assert job(*TINY, typed("env.system_prompt", prompt)).run.env.system_prompt == prompt


@pytest.mark.parametrize(
    ("line", "is_refused"),
    [
        ("hf auth login --token hunter2", True),
        ("module load cuda && wandb login " + "0a" * 20, True),
        ("export DB_PASS=hunter2", True),
        ("hf auth login --token $HF_TOKEN", False),
        ('export HF_TOKEN="$(cat ~/token)"', False),
        ("export HF_TOKEN=${MY_TOKEN:-}", False),
    ],
)
def test_a_line_for_the_shell(line, is_refused):
    assert bool(findings(*TINY, "launcher=slurm", f"launcher.setup=['{line}']", code="secret-in-config")) == is_refused
    write_site(f"launchers:\n  slurm:\n    setup: ['{line}']")
    assert bool(findings(*TINY, "launcher=slurm", code="secret-in-config")) == is_refused


def test_a_variable_with_a_harmless_name_cannot_bring_one_in(monkeypatch):
    monkeypatch.setenv("JUDGE", f"--key={KEY}")
    (finding,) = findings(*TINY, "env.variables.OPTIONS=${oc.env:JUDGE}", level="error")
    assert (finding.code, KEY in finding.message) == ("secret-in-config", False)


def test_random_keys_are_found_under_vague_names(samples):
    rng = random.Random(0)
    for _ in range(samples(200, 5000)):
        value = "".join(rng.choices(rng.choice([string.hexdigits[:16], string.ascii_letters + string.digits]), k=40))
        assert is_secret(rng.choice(["KEY", "JUDGE_KEY", "AUTH", "keys.my-token"]), value), value
