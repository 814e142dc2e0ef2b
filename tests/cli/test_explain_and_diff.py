import pytest

from rlrun.store.freeze import freeze
from tests.helpers import HEADLINE, TINY, job, write, write_site


def explained(rlrun, *arguments):
    return {row["key"]: row for row in rlrun("explain", *arguments, "--json").json["values"]}


def test_explain_gives_each_values_source_and_arguments(rlrun, monkeypatch):
    site = write_site("models: {nemotron5_56b: {tokenizer: /t}}")
    write("conf/experiment/e.yaml", "# @package _global_\noptim: {lr: 2e-6}")
    monkeypatch.setenv("TP", "4")
    rows = explained(rlrun, *HEADLINE, "experiment=e", "algorithm.minibatches=4", "--from-env")
    sources = {
        "algorithm.minibatches": "on the command line",
        "model.parallel.tensor": "from $TP",
        "model.tokenizer": str(site),
        "optim.lr": "conf/experiment/e.yaml",
        "algorithm.clamp_eps_upper": "model_env/nemotron5_56b_dapo.yaml",
        "algorithm.clamp_eps_lower": "by default",
    }
    assert all(rows[key]["source"].endswith(end) for key, end in sources.items())
    assert rows["optim.lr"]["arguments"] == [["--lr", "2e-06"]]
    assert ["--global-batch-size", "256"] in rows["algorithm.minibatches"]["arguments"]
    assert rows["algorithm.normalize_by_std"]["support"].startswith("differs")


@pytest.mark.parametrize("experiment", ["nemotron_dapo", "gridsim", "travelplanner", "coding_agent"])
def test_explain_accounts_for_every_argument(rlrun, experiment):
    rows = explained(rlrun, f"experiment={experiment}")
    shown = {tuple(words) for row in rows.values() for words in row["arguments"]}
    assert shown == {argument.words for argument in job(f"experiment={experiment}").command.arguments}


def test_explain_keeps_the_keys_that_are_asked_for(rlrun):
    _, line = rlrun("explain", *HEADLINE, "optim.lr").out.splitlines()
    assert line.split() == ["optim.lr", "1e-06", "in", "preset", "model/nemotron5_56b.yaml", "--lr", "1e-06"]
    assert "Did you mean algorithm.kl_beta?" in rlrun("explain", "algorithm.kl_bta").err


def differences(rlrun, *arguments):
    found = rlrun("diff", "--json", *arguments).json["differences"]
    return {one["key"]: (one["first"], one["second"], one["in_maths"]) for one in found}


def test_diff_tells_the_maths_from_the_rest(rlrun):
    found = differences(rlrun, *TINY, "--", *TINY, "optim.lr=0.01", "run.save_every=5", "algorithm.kl_estimator=k1")
    assert found == {
        "optim.lr": (0.001, 0.01, True),
        "run.save_every": (20, 5, False),
        "algorithm.kl_estimator": ("k3", "k1", False),
    }
    assert "Nothing differs in the maths." in rlrun("diff", "model=tiny", "model=tiny run.name=other").out


def test_diff_takes_run_folders_ids_and_names(rlrun):
    first, second = job(*TINY, "run.name=base"), job(*TINY, "run.name=base", "run.seed=1")
    freeze(first, fresh=False)
    assert differences(rlrun, "base", "model=tiny run.name=base") == {}
    freeze(second, fresh=False)
    for reference in (second.directory, second.directory / "run.json", second.id[:6]):
        assert differences(rlrun, first.id, reference) == {"run.seed": (0, 1, True)}
    assert "could be any of" in rlrun("diff", "base", first.id).err
    assert "no run or sweep in" in rlrun("diff", "nothing", first.id).err
    assert rlrun("diff", first.id).status == 2


def test_diff_across_backends_lists_what_differs_in_the_maths(rlrun):
    settings = "model=qwen3_8b rollout.temperature=0.7 env.reward=null"
    verl, megatron = rlrun("diff", "--json", f"{settings} backend=verl", f"{settings} backend=megatron").json["runs"]
    codes = {finding["code"] for finding in megatron["findings"]} - {finding["code"] for finding in verl["findings"]}
    assert codes >= {"advantage-differs", "temperature-differs"}
    found = differences(rlrun, settings, f"{settings} backend=megatron")
    assert {key for key in found if found[key][2]} == {"run.seed", "native.megatron.langrl-env-config"}
    assert "6.9% larger" in rlrun("diff", settings, f"{settings} backend=megatron").out  # sqrt(8 / 7)


def test_diff_shows_what_a_moved_experiment_leaves_behind(rlrun):
    found = differences(rlrun, "experiment=gridsim", "experiment=gridsim backend=verl")
    assert found["backend.entrypoint"] == ("agent_env.training.skyrl.train", None, True)
    assert found["native.skyrl.environment.env_class"] == ("agentenv", None, True)
