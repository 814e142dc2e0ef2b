"""The chat template's switches."""

from pathlib import Path

import pytest

from rlrun.plan.planner import open_catalog
from tests.helpers import findings, job, plan, the_error, write

MODEL = ("model=qwen3_4b", "env=countdown")
SWITCHED = "{{ messages[-1].content }}{% if enable_thinking is false %} no{% endif %}{{ reasoning_effort }}"


def with_template(template):
    write("tokenizer/chat_template.jinja", template)
    write("tokenizer/tokenizer_config.json", "{}")
    return (*MODEL, f"model.tokenizer={Path('tokenizer').absolute()}")


@pytest.mark.parametrize("env", ["custom", "countdown", "gsm8k", "math", "dapo"])
def test_no_packaged_model_thinks_under_a_packaged_limit(env):
    models = [model for model in open_catalog().options("model") if model.startswith("qwen3")]
    own = ("env.train_data=pick", "env.reward=math") if env == "custom" else ()
    assert {plan(f"model={model}", f"env={env}", *own).runs[0].job.run.rollout.thinking for model in models} == {False}


@pytest.mark.parametrize(
    "override",
    [
        "rollout.max_response_tokens=16384",
        "model.path=Qwen/Qwen3-4B-Base",
        "native.verl.data.apply_chat_template_kwargs.enable_thinking=true",
        "backend.version=0.4.1",
        "backend=skyrl native.skyrl.generator.batched=true",
        "rollout.thinking=null",
    ],
)
def test_the_preset_gives_way(override):
    assert job(*MODEL, *override.split()).run.rollout.thinking is None


def test_a_variable_that_the_template_does_not_read_is_refused():
    switched = with_template(SWITCHED)
    assert [one.fix for one in findings(*switched, code="thoughts-cut-off")] == [("rollout.thinking=false",)]
    planned = job(*switched, "rollout.thinking=false", "rollout.chat_template_kwargs.reasoning_effort=low")
    assert {"enable_thinking=false", "reasoning_effort=low"} <= {arg.rpartition(".")[2] for arg in planned.command.args}
    assert (
        "Did you mean reasoning_effort?"
        in the_error(*switched, "rollout.chat_template_kwargs={reasoning_efort:low}").message
    )
    other = with_template("{{ messages[-1].content }}{{ thinking }}")
    refusal = the_error(*other, "rollout.thinking=false")
    assert refusal.code == "no-template-variable"
    assert job(*other, "rollout.thinking=false", *refusal.fix).run.rollout.template_kwargs == {"thinking": False}


def test_native_keys_stay_free_until_the_run_decides_them():
    native = "native.verl.actor_rollout_ref.rollout.top_k=20"
    assert "actor_rollout_ref.rollout.top_k=20" in job(*MODEL, native).command.args
    assert the_error(*MODEL, native, "rollout.top_k=5").code == "native-key-taken"
