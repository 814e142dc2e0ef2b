"""The plan's reading of a tokenizer, against transformers'."""

import json
import random
import subprocess
import sys

import pytest

from rlrun.probe import hub, tokenizer
from tests.rigs.chat_model import CHATML, save_tokenizer

FANCY = """\
{{- bos_token }}
{%- for message in messages %}
    {%- if message.role == 'system' %}{{ message | tojson }}{% continue %}{% endif %}
    {%- generation %}
[{{ message.role }}] {{ message.content | trim }}{{ eos_token }}
    {% endgeneration -%}
{%- endfor %}
{%- if tools is not none %}tools{% endif %}{{ strftime_now('%Y') }}
{%- if add_generation_prompt %}[assistant]{% endif %}"""
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system turn') }}{% endif %}" + CHATML
THINKS = CHATML + "<think>\n{% if enable_thinking is false %}\n</think>\n{% endif %}"


def opens_thought(folder, **template_kwargs):
    return tokenizer.opens_thought(str(folder), hub.Cache.of(), template_kwargs)


@pytest.mark.parametrize("template", [CHATML, FANCY, NO_SYSTEM, None], ids=["chatml", "fancy", "no system", "none"])
def test_lengths_are_the_trainers(tmp_path, template):
    transformers = pytest.importorskip("transformers")
    from rlrun.config.schema import Rollout
    from rlrun.embedded import prompts
    from rlrun.envs.data import Message

    folder, rng = save_tokenizer(tmp_path / "model", template), random.Random(0)
    roles = (["user"], ["system", "user"], ["user", "assistant", "user"])
    chats = [
        tuple(Message(role, "".join(rng.choices("ab <>é語\n", k=rng.randrange(1, 40)))) for role in rng.choice(roles))
        for _ in range(40)
    ]
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    trained = prompts.encode(
        [prompts.Problem(chat, "") for chat in chats], theirs, Rollout(max_response_tokens=1), None
    )
    ours = tokenizer.find(str(folder), hub.Cache.of())
    counted = ours.lengths([[message._asdict() for message in chat] for chat in chats])
    assert counted == [len(prompt.tokens) for prompt in trained]


def test_a_thought_is_open_only_if_the_generation_prompt_leaves_it_so(tmp_path):
    thinks = save_tokenizer(tmp_path / "thinks", THINKS)
    assert opens_thought(thinks)
    assert not opens_thought(thinks, enable_thinking=False)
    assert not opens_thought(save_tokenizer(tmp_path / "plain", CHATML))
    assert not opens_thought(save_tokenizer(tmp_path / "mentions", "Begin with <think>. " + CHATML))
    assert not opens_thought(save_tokenizer(tmp_path / "broken", "{% if"))
    assert not opens_thought(tmp_path / "absent")
    assert not opens_thought("not/downloaded")


def test_a_template_in_the_config_of_a_cached_model_is_found(tmp_path):
    cache = hub.Cache.of({"HF_HUB_CACHE": str(tmp_path)})
    assert not tokenizer.opens_thought("a/b", cache)
    folder = save_tokenizer(tmp_path / "models--a--b/snapshots/123", None)
    named = [{"name": "tool_use", "template": CHATML}, {"name": "default", "template": THINKS}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    (tmp_path / "models--a--b/refs").mkdir()
    (tmp_path / "models--a--b/refs/main").write_text("123")
    assert tokenizer.opens_thought("a/b", cache)


def test_counting_imports_no_torch(tmp_path):
    program = (
        "import sys; from rlrun.probe import hub, tokenizer\n"
        "tokenizer.find(sys.argv[1], hub.Cache.of()).lengths([[{'role': 'user', 'content': 'a'}]])\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, save_tokenizer(tmp_path / "model", CHATML)], check=True)
