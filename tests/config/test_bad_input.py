import random
import re
from pathlib import Path

import pytest

from tests.helpers import HEADLINE, TINY, job, plan, the_error, write


@pytest.mark.parametrize(
    ("override", "code", "parts"),
    [
        ("algorithm.kl_bta=0.1", "unknown-key", ["algorithm.kl_bta", "Did you mean algorithm.kl_beta?"]),
        ("+algorithm.kl_bta=0.1", "unknown-key", ["Did you mean algorithm.kl_beta?"]),
        ("++algoritm.kl_beta=0.1", "unknown-key", ["Did you mean algorithm.kl_beta?"]),
        ("~algorithm.kl_bta", "unknown-key", ["Did you mean algorithm.kl_beta?"]),
        ("algorithm={kl_bta:1}", "unknown-key", ["Did you mean algorithm.kl_beta?"]),
        ("lr=0.1", "unknown-key", ["Did you mean optim.lr?"]),
        ("modle=tiny", "unknown-key", ["Did you mean model?"]),
        ("optim.lr.x=1", "unknown-key", ["optim.lr.x"]),
        ("native.megatrn.bf16=true", "unknown-key", ["Did you mean megatron?"]),
        ("native.embedded.precison=8", "unknown-key", ["Did you mean native.embedded.precision?"]),
        ("~native.embedded.precision", "unknown-key", ["removes nothing"]),
        ("model=nemotron56b", "unknown-option", ["Did you mean model=nemotron5_56b?"]),
        ("model=", "unknown-option", ["The options are"]),
        ("model=../env/copy", "unknown-option", ["The options are"]),
        ("model=hf", "missing-value", ["model.path"]),
        ("algorithm.group_size=abc", "bad-value", ["algorithm.group_size is abc", "whole number", "group_size=16"]),
        ("algorithm.group_size=4.5", "bad-value", ["4.5", "whole number"]),
        ("algorithm.group_size=true", "bad-value", ["whole number"]),
        ("algorithm.group_size=0", "bad-value", ["at least 1"]),
        ("algorithm.group_size=null", "bad-value", ["whole number"]),
        ("algorithm.kl_beta=-1", "bad-value", ["at least 0"]),
        ("algorithm.kl_beta=nan", "bad-value", ["finite"]),
        ("algorithm.normalize_by_std=flase", "bad-value", ["true or false"]),
        ("optim.schedule=cosin", "bad-value", ["Did you mean cosine?"]),
        ("env.reward=exact", "bad-value", ["exact_match"]),
        ("optim=3", "not-a-value", ["optim.lr"]),
        ("backend.name=megatron", "not-a-value", ["backend=megatron"]),
        ("run.name=${nothing}", "bad-interpolation", ["nothing"]),
        ("run.name=${run.name}", "bad-interpolation", ["run.name"]),
        ("algorithm.group_size=4,8", "bad-override", ["Add -m"]),
        ("tiny", "bad-override", ["KEY=VALUE"]),
        ("optim.lr=[1", "bad-override", ["does not parse"]),
        ("native.megatron.--bf16=true", "bad-override", ["native.megatron.bf16"]),
        ("algorithm.minibatches=3", "batch-not-divisible", ["128", "algorithm.minibatches=2"]),
        ("algorithm.loss_aggregation=constant", "missing-value", ["algorithm.loss_divisor=3"]),
        ("algorithm.prompts_per_step=2000", "too-few-prompts", ["1024"]),
        ("model.megatron_checkpoint=/weights", "unsupported", ["would ignore"]),
        ("env=native", "env-not-portable", ["env=pick"]),
    ],
)
def test_one_clear_message_and_status_2(train, override, code, parts):
    status, out, err = train(override)
    assert (status, out) == (2, "")
    assert not Path("outputs").exists()
    assert err.count("error ") == 1
    assert err.startswith(f"error    {code}  ")
    for part in parts:
        assert part in err


@pytest.mark.parametrize(
    ("path", "text", "overrides", "parts"),
    [
        ("algorithm/a.yaml", "kl_bta: 0.1", ["algorithm=a"], ["Did you mean algorithm.kl_beta?"]),
        ("algorithm/a.yaml", "kl_bta: null", ["algorithm=a"], ["algorithm.kl_bta"]),
        ("algorithm/a.yaml", "kl_bta: {}", ["algorithm=a"], ["algorithm.kl_bta"]),
        ("algorithm/a.yaml", "group_size: many", ["algorithm=a"], ["many", "whole number"]),
        ("algorithm/a.yaml", "group_size: [4\npasses: 2", ["algorithm=a"], ["line 2"]),
        ("algorithm/a.yaml", "passes: 1\npasses: 2", ["algorithm=a"], ["duplicate key passes", "line 2"]),
        ("algorithm/a.yaml", "- passes", ["algorithm=a"], ["`key: value`"]),
        ("algorithm/a.yaml", "passes:2", ["algorithm=a"], ["a space after each colon"]),
        ("algorithm/a.yaml", "name: ${oops", ["algorithm=a"], ["not valid YAML"]),
        ("algorithm/a.yaml", "a: &a [*a]", ["algorithm=a"], ["not valid YAML"]),
        ("algorithm/a.yaml", "defaults: [grop]", ["algorithm=a"], ["Did you mean algorithm=grpo?"]),
        ("algorithm/a.yaml", "defaults: grpo", ["algorithm=a"], ["must be a list"]),
        ("algorithm/grpo.yaml", "defaults: [grpo, _self_]", [], ["includes itself"]),
        ("config.yaml", "defaults: [_self_]", [], ["another project"]),
        ("experiment/e.yaml", "defaults: [{model: tiny}]", ["experiment=e"], ["override /model: tiny"]),
        ("experiment/e.yaml", "# @package _global_\nrun: {seed: 1}\nrun.seed: 2", ["experiment=e"], ["run.seed twice"]),
        ("model/m.yaml", "lora:\n\trank: 2", ["model=m"], ["a tab at line 2"]),
        ("model/m.yaml", "optim: {lr: 0.1}", ["model=m"], ["# @package _global_"]),
        ("model_env/tiny_copy.yaml", "# @package _global_\noptim: {rl: 1}", TINY, ["optim.rl"]),
        ("experiment/e.yaml", "# @package _global_\nmodel: tiny", ["experiment=e"], ["override /model: tiny"]),
        ("experiment/e.yaml", "# @package _global_\nrun: {name: 1.10}", ["experiment=e"], ["in quotes"]),
    ],
)
def test_a_bad_file_is_named(path, text, overrides, parts):
    write(f"conf/{path}", text)
    message = the_error(*overrides).message
    for part in [f"conf/{path}", *parts]:
        assert part in message


def test_a_typo_is_found_even_where_a_later_layer_removes_it():
    write("conf/algorithm/a.yaml", "kl_bta: 0.1")
    assert the_error("algorithm=a", "algorithm.kl_beta=0").code == "unknown-key"


def test_a_bad_flag_or_folder_is_refused(train):
    assert "Did you mean --dry-run?" in train("--dryrun").err
    assert train("--config-dir", "nowhere") == (
        2,
        "",
        "error    no-config-dir  --config-dir nowhere is not a folder.\n",
    )
    assert train("--cfg", "all").status == train("--config-dir=~nobody-here/x").status == 2
    assert train("--cfg", "job", "native.embedded.typo=1").status == 2


@pytest.mark.parametrize("arguments", [["algorithm.kl_bta=1"], ["--nope"], ["model=x", "--cfg", "job"]])
def test_json_is_printed_when_refusing_too(train, arguments):
    result = train("--json", "--dry-run", *arguments)
    assert (result.status, result.json["runs"], result.err) == (2, [], "")
    assert [set(finding) for finding in result.json["findings"]] == [{"level", "code", "keys", "message", "fix"}]


@pytest.mark.parametrize(
    "override",
    [
        "backend.variables.HF_TOKEN=hunter2",
        "backend.variables={WANDB_API_KEY:hunter2}",
        "backend.variables.HF_TOKEN=hunter2,[",
        "native.megatron.wandb-key=hunter2",
        "native.verl.ray_kwargs.ray_init.runtime_env.env_vars.GITHUB_TOKEN=hunter2",
        """native.slime.train-env-vars='{"WANDB_API_KEY": "hunter2"}'""",
        "backend.variables.https_proxy=http://me:hunter2@proxy.invalid",
        "run.name=${oc.env:MY_SECRET}",
    ],
)
def test_a_secret_is_refused_and_not_repeated(train, monkeypatch, override):
    monkeypatch.setenv("MY_SECRET", "hunter2")
    result = train(*HEADLINE, override, "--dry-run", "--json")
    assert [finding["code"] for finding in result.json["findings"]] == ["secret-in-config"]
    assert "hunter2" not in result.out + result.err


def test_token_counts_are_not_taken_for_secrets():
    assert job(*HEADLINE, "native.megatron.rl-skip-bos-token=true", "backend.variables.MAX_TOKENS=8")


@pytest.mark.heavy
def test_no_override_gives_a_traceback(samples):
    rng = random.Random(0)
    names = ["model", "env", "run.name", "run.root", "model.path", "optim.lr", "run.steps", "native", "native.megatron"]
    names += [
        "native.megatron.a",
        "native.megatron.a.b",
        "backend.variables.A",
        "model.architecture",
        "model.architecture.layers",
    ]
    names += [
        "experiment",
        "backend",
        "algorithm.group_size",
        "hardware.nodes",
        "from_env.A",
        "",
        "a/b",
        "model@x",
        "model_env",
    ]
    pieces = [
        *"[]{}(),:'\"\\$=~*/. é\n\0-",
        "1",
        "0",
        "1e999",
        "9" * 400,
        "null",
        "true",
        "tiny",
        "${",
        "???",
        "range(",
        "glob(",
        "x" * 300,
    ]
    for _ in range(samples(400, 8000)):
        overrides = [
            rng.choice(["", "", "+", "~"]) + rng.choice(names) + "=" + "".join(rng.choices(pieces, k=rng.randint(0, 3)))
            for _ in range(rng.randint(1, 2))
        ]
        planned = plan(*rng.choice([TINY, HEADLINE]), *overrides, multirun=rng.random() < 0.5)
        assert planned.runs or planned.is_refused(launching=False), overrides


@pytest.mark.parametrize("override", ["model.architecture.experts=4", "model.architecture.kv_heads=3"])
def test_a_shape_that_the_tiny_model_cannot_take_is_refused(override):
    assert the_error(*TINY, override).keys == (override.partition("=")[0],)


def test_a_bad_values_fix_is_the_value_that_it_replaced(train):
    (finding,) = train("--json", "--dry-run", "rollout.top_p=2").json["findings"]
    assert (finding["code"], finding["fix"]) == ("bad-value", ["rollout.top_p=1.0"])


@pytest.mark.parametrize(
    ("typed", "meant"), [("qwen3_5_9b", None), ("llama3_1_405b", None), ("qwen2.5-7b", "qwen2_5_7b"), ("tiney", "tiny")]
)
def test_no_model_of_another_size_is_suggested(typed, meant):
    assert re.findall(r"Did you mean model=(\w+)", the_error(f"model={typed}").message) == [meant] * bool(meant)


def test_a_missing_value_is_no_fix():
    assert the_error("model=hf", "model.path=[a,b]").fix == ()
