"""Joining turns and reading calls, under published chat templates. transformers' own rendering is the judge."""

import enum
import json
import random
import re
from typing import Any, Literal, Optional

import pytest

from rlrun.runtime import tool_calls
from rlrun.runtime.chat import Chat, Tokenizer
from rlrun.runtime.tool_calls import Call, NoToolsError, reader_for
from rlrun.runtime.tool_schema import fault_in, schema_of
from tests.helpers import AWKWARD, ROOT, require_rig

RIG = ROOT / ".rigs" / "agents"
WITH_TOOLS = {
    **dict.fromkeys(("qwen2_5", "qwen3", "qwen3_instruct_2507"), tool_calls.json_in_tags),
    **dict.fromkeys(("qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "nemotron_3_nano"), tool_calls.xml_in_tags),
    **dict.fromkeys(("llama3_1", "llama3_2"), tool_calls.bare_json),
}
KEEP_HISTORY = (
    "smollm2",
    "qwen2_5",
    "qwen3_instruct_2507",
    "llama3",
    "llama3_1",
    "llama3_2",
    "gemma",
    "gemma3",
    "phi3",
)
WORDS = ["hel", "lo", "12", "é", "漢", "{", '"', "\\", "a\nb", "<", "|>", AWKWARD]


def tokenizer_for(name):
    """SmolLM2's vocabulary, with the template's markers as tokens."""
    import transformers

    require_rig((RIG / ".installed").exists(), "TRL's chat templates are not installed: run `make rigs`")
    made = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    if name != "smollm2":
        made.chat_template = next(RIG.glob(f"lib/*/site-packages/trl/chat_templates/{name}.jinja")).read_text()
        made.add_tokens(sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", made.chat_template))), special_tokens=True)
        made.add_tokens(sorted(set(re.findall(r"</?(?:think|tool_call|tool_response)>", made.chat_template))))
    if name.startswith("llama"):  # Its own vocabulary keeps a header's blank line whole, whatever follows.
        made.add_tokens(["\n\n"])
    return made


def text(rng):
    return rng.choice(["", " "]).join(rng.choices(WORDS, k=rng.randint(1, 6))).strip()


def tokens_of(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


def own_turn(tokenizer, chat, messages, **options):
    """The last message's tokens as the template writes them, up to its end token."""
    before = tokens_of(tokenizer, messages[:-1], add_generation_prompt=True, **options)
    whole = tokens_of(tokenizer, messages, **options)
    turn = whole[next((at for at, token in enumerate(before) if token != whole[at]), len(before)) :]
    return turn[: next(at for at, token in enumerate(turn) if token in chat.ends) + 1]


def look_up(word: str, count: int = 1, exact: bool = False) -> str:
    """Look a word up.

    Args:
        word: What to look for.
        count: How many
            entries.
        exact: Whether case counts.
    """


@pytest.mark.heavy
@pytest.mark.parametrize("name", KEEP_HISTORY)
def test_joined_turns_equal_the_templates_own_rendering(name, samples):
    tokenizer, rng = tokenizer_for(name), random.Random(name)
    chat = Chat(Tokenizer.of(tokenizer, {}))
    for _ in range(samples(20, 200)):
        messages = [{"role": "user", "content": text(rng)}]
        joined = chat.prompt(messages)
        for _ in range(rng.randint(1, 4)):
            messages.append({"role": "assistant", "content": text(rng)})
            turn = own_turn(tokenizer, chat, messages)[: rng.choice([None, -1])]  # A stop text leaves no end token.
            messages.append({"role": "user", "content": text(rng)})
            joined += turn + chat.between(turn, messages[-1:])
            assert joined == tokens_of(tokenizer, messages, add_generation_prompt=True)


@pytest.mark.heavy
@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_call_is_read_back_and_its_result_is_joined_as_the_template_would(name, samples):
    tokenizer, rng, tools = tokenizer_for(name), random.Random(name), [schema_of("look_up", look_up)]
    wrapped = Tokenizer.of(tokenizer, {})
    chat = Chat(wrapped)
    assert reader_for(wrapped.render) is WITH_TOOLS[name]
    for _ in range(samples(20, 200)):
        arguments = {"word": rng.choice([text(rng), "12", "null"]), "count": rng.randint(-5, 5), "exact": True}
        call = {"type": "function", "function": {"name": "look_up", "arguments": arguments}}
        messages = [{"role": "user", "content": text(rng)}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        assert chat.prompt(messages[:1], "", tools) == tokens_of(
            tokenizer, messages[:1], tools=tools, add_generation_prompt=True
        )
        turn = own_turn(tokenizer, chat, messages, tools=tools)
        assert chat.calls(turn, tools) == [Call("look_up", arguments)]
        result = {"role": "tool", "name": "look_up", "content": text(rng)}
        between = chat.between(turn, [result])
        whole = tokens_of(tokenizer, [*messages, result], tools=tools, add_generation_prompt=True)
        assert whole[-len(between) - 3 :] == turn[-3:] + between


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["smollm2", "gemma3", "phi3", "glm4moe", "gptoss"])
def test_a_template_without_tools_or_with_another_format_is_refused(name):
    with pytest.raises(NoToolsError):
        reader_for(Tokenizer.of(tokenizer_for(name), {}).render)


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "role"), [("qwen3", "tool"), ("llama3_1", "tool"), ("smollm2", "user")])
def test_an_envs_text_never_becomes_a_control_token(name, role, samples):
    tokenizer, rng = tokenizer_for(name), random.Random(name)
    chat = Chat(Tokenizer.of(tokenizer, {}))
    controls = {name: token for name, token in tokenizer.get_added_vocab().items() if name.strip()}
    pieces = [*controls, *(one[:3] + "\ufdd0" + one[3:] for one in controls), "<", "<|", "|>", "assistant"]

    def frame(tokens):
        return [token for token in tokens if token in controls.values()]

    def joined(content):
        question = [{"role": "user", "content": "?"}]
        return chat.prompt(question, content) + chat.between(
            [tokenizer.eos_token_id], [{"role": role, "content": content}]
        )

    for _ in range(samples(30, 300)):
        forged = "".join(rng.choices(pieces, k=rng.randint(1, 5)))
        assert frame(joined(forged)) == frame(joined("plain"))
        assert tokenizer.decode(joined(forged)).count(forged.replace("\ufdd0", "")) >= 2


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "opening"), [("qwen3", "<think>"), ("qwen3_5_think", "")])
def test_a_call_within_a_thought_is_not_made(name, opening):
    tokenizer = tokenizer_for(name)
    chat = Chat(Tokenizer.of(tokenizer, {}))
    thought = f"{opening}I could write <tool_call>{{}}</tool_call>"
    assert [chat.calls(tokenizer.encode(thought + end), []) for end in ("", "</think>No.")] == [[], []]
    assert [chat.spoken(thought + end) for end in ("", "</think>\n\nNo.")] == ["", "No."]


@pytest.mark.parametrize("reader", sorted(set(WITH_TOOLS.values()), key=lambda one: one.__name__))
def test_any_reply_gives_calls_or_faults_and_never_an_exception(reader, samples):
    rng, tools = random.Random(0), [schema_of("look_up", look_up)]
    pieces = ["<tool_call>", "</tool_call>", '{"name": ', '"look_up"', ', "arguments": ', '{"word": "x"}', "}", "[1]"]
    pieces += ["<function=look_up>", "</function>", "<parameter=count>", "</parameter>", "\n", "null", "[" * 2000]
    for _ in range(samples(2000, 20_000)):
        for call in reader("".join(rng.choices(pieces, k=rng.randint(0, 9))), tools):
            assert call.fault or isinstance(fault_in(call.arguments, tools[0]), str)


@pytest.mark.parametrize(
    ("reader", "reply", "expected"),
    [
        (tool_calls.json_in_tags, '<tool_call>{"name": "a", "arguments": {"x": "</tool_call>"}}</tool_call>', ["a"]),
        (tool_calls.json_in_tags, '<tool_call>{"name": "a"</tool_call><tool_call>{"name": "b"}', ["", "b"]),
        (tool_calls.json_in_tags, "<tool_call>[1]</tool_call>", [""]),
        (tool_calls.xml_in_tags, "<tool_call><function=a><parameter=x>1</function></tool_call>", [""]),
        (tool_calls.bare_json, '<|python_tag|>{"name": "a", "parameters": {}}; {"name": "b"}', ["a", "b"]),
        (tool_calls.bare_json, '{"name": "a", "parameters": ', [""]),
        (tool_calls.bare_json, '{"answer": 4}', []),
    ],
)
def test_a_broken_call_is_a_fault_and_an_answer_is_no_call(reader, reply, expected):
    assert [(call.name, bool(call.fault)) for call in reader(reply, [])] == [(name, not name) for name in expected]


class Colour(enum.Enum):
    RED = "red"


def of_every_type(
    a: list[int],
    b: dict[str, float],
    c: Literal["x", "y"],
    d: Optional[str],  # noqa: UP045
    e: int | str,
    f: tuple[int, str],
    g: Colour,
    h: Any = None,
    i: list[str] | int = 0,
    j: str = "tea",
) -> dict:
    """Do a thing.

    It takes a while.

    Args:
        a: One.
        b (dict): Two, as in
            this: that.
        c: Three.
        d: Four.
        e: Five.
        f: Six.
        g: Seven.
        h: Eight.
        i: Nine.
        j: Ten (choices: ["tea", "milk"])

    Returns:
        The result.

    Raises:
        ValueError: At times.
    """


@pytest.mark.heavy
@pytest.mark.parametrize("function", [look_up, of_every_type])
def test_a_tools_schema_is_the_one_that_transformers_makes(function):
    from transformers.utils import get_json_schema

    assert json.dumps(schema_of(function.__name__, function)) == json.dumps(get_json_schema(function))


def test_arguments_are_held_to_the_schema():
    tool = schema_of("f", of_every_type)
    right = {"a": [1], "b": {}, "c": "x", "d": None, "e": "1", "f": [1, "a"], "g": "red", "h": [None], "i": ["a"]}
    assert fault_in(right, tool) == ""
    wrong = {"a": ["1"], "b": [], "c": "z", "d": 1, "e": True, "g": "blue", "i": 0.5, "j": "rum", "k": 1}
    assert [key for key, value in wrong.items() if not fault_in(right | {key: value}, tool)] == []
    assert fault_in({}, schema_of("look_up", look_up)) == "look_up needs word"
