import itertools
import random
import re
import shutil

import hydra
import pytest
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from rlrun.config import keys
from rlrun.config.catalog import Catalog
from rlrun.config.compose import Composer
from rlrun.config.sweep.expand import expand
from tests.helpers import HEADLINE, ROOT, TINY, findings, job, plan, the_error, write, write_site

LOWER, UPPER, GROUP, BETA = (
    f"algorithm.{name}" for name in ("clamp_eps_lower", "clamp_eps_upper", "group_size", "kl_beta")
)
SHIPPED = {"clamp_eps": 12, "group_size": 12, "kl_beta": 12, "grpo_grid": 24}


def runs(*overrides, **options):
    planned = plan(*overrides, **options)
    assert [finding.message for finding in planned.all_findings() if finding.level == "error"] == []
    return planned.runs


def values(keys, *overrides, **options):
    return [tuple(run.job.run.value(key) for key in keys) for run in runs(*TINY, *overrides, **options)]


def ids(*overrides, **options):
    return [run.job.id for run in runs(*overrides, **options)]


def sweep_file(text):
    write("conf/sweep/mine.yaml", text)
    return "sweep=mine"


def test_grpo_grid_is_its_overrides_typed_out():
    typed = [f"{UPPER}=0.2,0.28", f"{GROUP}=8,16", f"{BETA}=0,0.01", "run.seed=0,1,2", "algorithm.minibatches=4"]
    planned = plan("sweep=grpo_grid")
    assert [run.job.id for run in planned.runs] == ids(*typed, multirun=True)
    assert (planned.sweep.name, planned.sweep.axes) == ("grpo_grid", (UPPER, GROUP, BETA, "run.seed"))
    assert job(*planned.runs[-1].job.overrides).id == planned.runs[-1].job.id


@pytest.mark.heavy
@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_sweep_fits_every_model(name):
    size = SHIPPED[name]
    described = ["model=glob(*,exclude=hf)", "sweep.seeds=1"], size // 3 * (len(Catalog().options("model")) - 1)
    for overrides, expected in [(TINY, size), (HEADLINE, size), (["model=hf", "model.path=org/name"], size), described]:
        planned = runs(f"sweep={name}", *overrides)
        assert len(planned) == expected
        if UPPER in planned[0].job.sweep.axes:
            assert min(run.job.run.algorithm.updates_per_step for run in planned) > 1


def test_a_grid_has_the_points_of_hydras_sweeper(samples):
    rng = random.Random(0)
    axes = {
        "run.seed": ["1,2", "range(3)", "range(9,0,-4)", "sort(3,1,2)", "int(1.0,2.0)", "7"],
        "optim.lr": ["1e-5,0.1", "range(0.1,0.5,0.1)", "choice(1,2)", "tag(x,choice(3,4))", "float(range(1,3))"],
        "native.verl.x": ["[1,2],[3]", "'a,b',c", "true,null", r"a\,b,c"],
    }
    for _ in range(samples(20, 200)):
        chosen = {key: rng.choice(axes[key]) for key in sorted(rng.sample(sorted(axes), rng.randint(1, 3)))}
        typed, parser = [f"{key}={text}" for key, text in chosen.items()], OverridesParser.create()
        (batch,) = BasicSweeper.split_arguments(parser.parse_overrides(typed), None)
        expected = [{one.key_or_group: one.value() for one in parser.parse_overrides(point)} for point in batch]
        lines = "".join(f"  {key}: |-\n    {text}\n" for key, text in chosen.items())
        for texts in (typed, [sweep_file(f"grid:\n{lines}")]):
            points = expand(texts, Catalog.discover(), multirun=True).points()
            assert [{one.key: one.value for one in point} for point in points] == expected


@pytest.mark.heavy
def test_each_point_is_what_hydra_composes_for_it(samples, tmp_path):
    """The points of a sweep share files, selections and interpolations, and none may see another's values."""
    conf = shutil.copytree(ROOT / "conf", tmp_path / "flat")
    shutil.copytree(ROOT / "launchers", conf / "launcher")
    rng = random.Random(0)
    groups = {
        "model": ["tiny", "qwen3_8b", "nemotron5_56b"],
        "hardware": ["1x8h100", "2x8h100", "4x8h100"],
        "algorithm": ["grpo", "dapo", "dr_grpo"],
    }
    values = {
        "rollout.max_response_tokens": ["64", "128", "256"],
        "native.verl.a": ["1", "1.0", "true", "[1,2]", "${rollout.max_response_tokens}"],
        "native.verl.b": ["'b=${native.verl.a}'", "'${.a}'", "'${oc.select:optim.lr}'", "['${algorithm.kl_beta}',2]"],
        "algorithm.kl_beta": ["0", "0.5", "${optim.lr}"],
        "optim.lr": ["1e-5", "0.25"],
    }
    for _ in range(samples(3, 40)):
        swept = {rng.choice(sorted(groups)), *rng.sample(sorted(values), 2)}
        typed = [
            f"{'++' * (key in values)}{key}={','.join(rng.sample(options, 2 if key in swept else 1))}"
            for key, options in (groups | values).items()
        ]
        typed += ["backend=verl", "launcher=slurm"]
        (batch,) = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(typed), None)
        composer = Composer(Catalog())
        for overrides, point in zip(batch, expand(typed, Catalog(), multirun=True).points(), strict=True):
            with hydra.initialize_config_dir(str(conf), version_base="1.3"):
                theirs = dict(keys.flatten(OmegaConf.to_container(hydra.compose("config", overrides), resolve=True)))
            run = composer.compose(point).run
            fields = theirs.keys() & keys.FIELDS.keys() - {"run.root"}  # rlrun makes it absolute.
            assert {key: run.value(key) for key in fields} == {key: theirs[key] for key in fields}, overrides
            assert [repr(run.native_args[name]) for name in "ab"] == [repr(theirs[f"native.verl.{n}"]) for n in "ab"]


def test_a_file_in_hydras_form_means_what_hydra_reads_in_it(tmp_path):
    text = """
        # @package _global_
        defaults:
          - override /model: tiny
        hydra:
          mode: MULTIRUN
          sweep: {dir: multirun}
          sweeper:
            params:
              algorithm.group_size: 4,8
              +run.seed: range(2)
        run: {steps: 7}
        """
    write("plain/config.yaml", "defaults: [_self_, model: other, sweep: mine]")
    write("plain/model/tiny.yaml", "name: tiny")
    write("plain/sweep/mine.yaml", text)
    with hydra.initialize_config_dir(str(tmp_path / "plain"), version_base="1.3"):
        theirs = hydra.compose("config", return_hydra_config=True)
    typed = [f"{key}={value}" for key, value in theirs.hydra.sweeper.params.items()]
    assert ids(sweep_file(text)) == ids(f"model={theirs.model.name}", *typed, multirun=True)
    assert {run.job.facts.steps for run in runs("sweep=mine")} == {theirs.run.steps}
    assert findings("sweep=mine", code="hydra-key-not-used")[0].keys == ("hydra.sweep.dir",)


def test_hydras_sweep_in_another_group_is_sent_to_its_own():
    write("conf/experiment/grid.yaml", "# @package _global_\nhydra: {sweeper: {params: {run.seed: '1,2'}}}")
    assert "goes in conf/sweep/" in the_error("experiment=grid").message


def test_submitits_keys_in_a_file_become_the_launchers():
    text = "defaults: [override /hydra/launcher: submitit_slurm]\nhydra: {launcher: {timeout_min: 90}}\nseeds: 1"
    launcher = plan(sweep_file(text)).runs[0].job.run.launcher
    assert (launcher.name, launcher.time) == ("slurm", "01:30:00")


def test_the_headings_multiply():
    chosen = sweep_file(f"""
        seeds: [5, 7]
        grid:
          algorithm: {{group_size: [4, 8]}}
        paired:
          - {{{LOWER}: [0.1, 0.2], {UPPER}: "0.3,0.4"}}
          - {{optim.lr: [1e-3, 2e-3], optim.warmup_steps: range(2)}}
        fixed: {{run.steps: 9}}
        """)
    found = values([GROUP, LOWER, UPPER, "optim.lr", "optim.warmup_steps", "run.seed", "run.steps"], chosen)
    factors = [(4,), (8,)], [(0.1, 0.3), (0.2, 0.4)], [(1e-3, 0), (2e-3, 1)], [(5, 9), (7, 9)]
    assert found == [sum(point, ()) for point in itertools.product(*factors)]


def test_a_point_takes_what_it_leaves_out_from_fixed_or_the_presets():
    chosen = sweep_file(f"""
        points:
          - {{algorithm: gspo, optim.lr: 0.5}}
          - {{{GROUP}: 2}}
          - {{}}
        fixed: {{optim.lr: 0.25}}
        """)
    shown = [{axis.key: axis.value for axis in run.varied} for run in runs(*TINY, chosen)]
    assert shown == [
        {"algorithm": "gspo", "optim.lr": 0.5, GROUP: 8},
        {"algorithm": "grpo", "optim.lr": 0.25, GROUP: 2},
        {"algorithm": "grpo", "optim.lr": 0.25, GROUP: 8},
    ]
    assert values(["optim.lr", GROUP], chosen) == [(0.5, 8), (0.25, 2), (0.25, 8)]


def test_groups_are_axes_and_each_combination_is_read_once(monkeypatch):
    read, layers = [], Catalog.layers
    monkeypatch.setattr(Catalog, "layers", lambda self, choices: read.append(choices) or layers(self, choices))
    chosen = sweep_file("grid:\n  backend: [verl, skyrl]\n  algorithm: glob(g*)\nseeds: 5\nfixed: {model: qwen3_8b}")
    found = [(run.job.run.backend.name, run.job.run.algorithm.name) for run in runs(chosen)[::5]]
    assert found == list(itertools.product(["verl", "skyrl"], ["grpo", "gspo"]))
    assert len(read) == 4


def test_seeds_count_from_the_runs_own():
    plain = job(*HEADLINE)
    repeats = runs(*HEADLINE, "sweep.seeds=3")
    assert [run.job.run.run.seed - plain.run.run.seed for run in repeats] == [0, 1, 2]
    assert repeats[0].job.id == plain.id
    assert values(["run.seed"], "sweep.seeds=4,2") == values(["run.seed"], "sweep.seeds=[4,2]") == [(4,), (2,)]


def test_a_typed_value_replaces_an_axis_and_one_value_pins_it():
    planned = plan(*TINY, "sweep=grpo_grid", "run.seed=4", f"{GROUP}=2,4,6", f"{BETA}=0", "algorithm.minibatches=2")
    found = [(run.job.run.value(UPPER), run.job.run.value(GROUP)) for run in planned.runs]
    assert found == list(itertools.product([0.2, 0.28], [2, 4, 6]))
    assert {(run.job.run.run.seed, run.job.run.algorithm.minibatches) for run in planned.runs} == {(4, 2)}
    assert planned.sweep.axes == (UPPER, GROUP)
    assert planned.runs[0].job.name == "tiny-copy-clamp_eps_upper=0.2-group_size=2-kl_beta=0-seed=4"


def test_a_typed_key_leaves_its_pairing():
    one_seed = ["sweep=clamp_eps", "run.seed=0"]
    assert values([LOWER, UPPER], *one_seed, f"{UPPER}=0.3") == [(0.1, 0.3), (0.2, 0.3), (0.4, 0.3)]
    crossed = values([LOWER, UPPER], *one_seed, f"{UPPER}=0.3,0.5")
    assert crossed == list(itertools.product([0.1, 0.2, 0.4], [0.3, 0.5]))
    (told,) = findings(*one_seed, f"{UPPER}=0.3,0.5", code="pairing-replaced")
    assert f"sweep.paired={LOWER},{UPPER}" in told.message
    for listed in (f"{LOWER},{UPPER}", f"[{UPPER},{LOWER}]"):
        new_pairs = [*one_seed, f"{LOWER}=0.1,0.3", f"{UPPER}=0.2,0.5", f"sweep.paired={listed}"]
        assert values([LOWER, UPPER], *new_pairs) == [(0.1, 0.2), (0.3, 0.5)]
        assert not findings(*new_pairs, code="pairing-replaced")


def test_a_typed_key_replaces_what_it_would_undo_and_no_more():
    chosen = sweep_file("grid: {model.lora.rank: [2, 4]}\nfixed: {run.steps: 3}")
    assert values(["model.lora.rank"], chosen) == [(2,), (4,)]
    (run,) = runs(*TINY, chosen, "~model.lora", "run.epochs=1")
    assert run.job.overrides == [*TINY, "~model.lora", "run.epochs=1"]


def test_a_native_key_may_be_absent_from_some_points():
    key = "native.megatron.no-bias-swiglu-fusion"
    chosen = sweep_file(f"grid: {{{key}: [null, true]}}")
    assert ["--no-bias-swiglu-fusion" in run.job.command.args for run in runs(*HEADLINE, chosen)] == [False, True]
    assert job(*HEADLINE, chosen, f"~{key}").id == job(*HEADLINE, chosen, f"{key}=null").id == job(*HEADLINE).id
    assert "removes nothing" in findings(*HEADLINE, chosen, f"~{key}s")[0].message


def test_mappings_on_the_command_line_are_explicit_points():
    (_, second) = runs(*TINY, "optim={lr:0.1,warmup_steps:1},{lr:0.2,warmup_steps:2}", multirun=True)
    assert [axis.text for axis in second.varied] == ["optim.lr=0.2", "optim.warmup_steps=2"]


def test_a_sweep_extends_another():
    chosen = sweep_file(f"defaults: [grpo_grid, _self_]\ngrid:\n  {BETA}: [0, 0.01, 0.1]")
    assert ids(*TINY, chosen) == ids(*TINY, "sweep=grpo_grid", f"{BETA}=0,0.01,0.1")


def test_a_sweep_beats_the_site_and_explain_names_its_file(rlrun):
    write_site("run: {root: /site}")
    chosen = sweep_file("grid: {run.seed: [1, 2]}\nfixed: {run.root: /swept}")
    assert values(["run.root"], chosen) == [("/swept",)] * 2
    assert "Use run.seed=1" in rlrun("explain", chosen).err
    assert "in conf/sweep/mine.yaml" in rlrun("explain", chosen, "run.seed=1", "run.root").out


def test_where_sweeps_are_looked_for(rlrun):
    for folder, seed in [("sweeps", 1), ("conf/sweep", 2)]:
        write(f"{folder}/kl_beta.yml", f"seeds: [{seed}]")
        assert values(["run.seed"], "+sweep=kl_beta") == [(seed,)]
    write("other/sweep/own.yaml", "# Mine.\nseeds: [3]")
    assert values(["run.seed"], "sweep=own", config_dirs=["other"]) == [(3,)]
    assert rlrun("list", "sweep", "--config-dir", "other", "--json").json == {"sweep": sorted([*SHIPPED, "own"])}
    assert job("sweep=null").sweep is None


def test_the_manuals_examples_have_the_sizes_that_it_states():
    page = (ROOT / "docs" / "sweeps.md").read_text()
    files = re.findall(r"```yml\n(# (\S+): `train (\S+)` is (\d+) runs.*?)```", page, re.DOTALL)
    for text, path, _, _ in files:
        write(path, text)
    commands = [found[2:] for found in files] + re.findall(r"(?m)^train (.*?) +#.*: (\d+) runs", page)
    assert [len(runs(*typed.split())) for typed, _ in commands] == [int(size) for _, size in commands]
    assert len(files) == page.count("```yml") > 0


def test_a_file_from_windows_with_headings_commented_out():
    expected = ids(*TINY, sweep_file("grid:\n  optim.lr: [1e-3, 0.01]\nseeds: 2\n"))
    text = "---\r\ngrid:\r\n\xa0\xa0optim.lr: 1e-3,\xa00.01 \t\r\nfixed:\r\n  # run.steps: 3\r\nseeds: '2'"
    write("conf/sweep/mine.yaml", "").write_bytes(text.encode("utf-8-sig"))
    assert ids(*TINY, "sweep=mine") == expected


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("", "sweeps nothing"),
        ("gird: {run.seed: [1]}", "Did you mean grid?"),
        ("grid: [run.seed]", "`KEY: VALUE` lines under `grid:`"),
        ("grid: {run.seed: []}", "gives run.seed no values"),
        ("grid: {algorithm.kl_bta: [0, 1]}", "Did you mean algorithm.kl_beta?"),
        ("grid: {model: [tiny, tinny]}", "Did you mean model=tiny?"),
        ("grid: {run.seed: range(3}", "does not parse"),
        ("grid: {optim.lr: [1, -1]}", "must be more than 0"),
        ("grid: {optim.lr: [1], seeds: 3}", "start of a line"),
        ("grid: {sweep: [kl_beta]}", "under `defaults:`"),
        ("grid: {run.seed: [1]}\nseeds: 2", "gives run.seed twice"),
        ("optim.lr: [1, 2]", "under `grid:`"),
        ("paired: {optim.lr: [1, 2], run.seed: [1]}", "optim.lr has 2 values and run.seed has 1 value"),
        ("paired: [optim.lr: [1, 2], run.seed: [1, 2]]", "fewer than two keys"),
        ("paired: {optim.lr: 'interval(1,2)', run.seed: [1]}", "cannot be paired"),
        ("points: {optim.lr: 1}", "must list its `points:`"),
        ("random: {optim.lr: [1, 2]}", "nothing says how often"),
        ("random: {optim.lr: [1, 2]}\nsamples: 0", "at least 1"),
        ("random: {optim.lr: 'tag(log,interval(0,1))'}", "must start above 0"),
        ("random: {optim.lr: 'tag(lg,interval(1,2))'}", "has the tag `lg`"),
        ("random: {optim.lr: 'interval(2,1)'}", "lower number to a higher"),
        ("seeds: 2\nsamples: 3", "nothing is drawn"),
        ("seeds: true", "whole number"),
        ("defaults: [mine]", "includes itself"),
        ("defaults: [grpo_gird]", "Did you mean sweep=grpo_grid?"),
        ("defaults: [override hydra/sweeper: optuna]", "optuna sweeper"),
        ("hydra: {sweeper: {parms: {run.seed: 1}}}", "under `params:`"),
        ("grid: {env.variables.HF_TOKEN: [planted]}", "secret"),
    ],
)
def test_a_mistake_in_a_file_names_the_file(text, part):
    message = the_error(*TINY[1:], sweep_file(text)).message
    assert part in message
    assert "conf/sweep/mine.yaml" in message
    assert "planted" not in message


@pytest.mark.parametrize(
    ("typed", "part"),
    [
        ("sweep=grpo", "The options are clamp_eps, group_size, grpo_grid, kl_beta."),
        ("sweep=kl_beta,group_size", "one name"),
        ("sweep=", "one name"),
        ("sweeps=kl_beta", "Did you mean sweep?"),
        ("sweep.sample=3", "Did you mean sweep.samples?"),
        ("sweep=kl_beta sweep.samples=3", "nothing is drawn"),
        ("sweep.seeds=2 run.seed=1", "both give the seeds"),
        ("optim.lr=1,2 sweep.paired=optim.lr,run.seed", "Add run.seed=A,B."),
        ("optim.lr=1,2 sweep.paired=optim.lr", "two keys or more"),
        ("model=interval(0,1) sweep.samples=2", "List the names."),
    ],
)
def test_a_mistake_on_the_command_line(typed, part):
    assert part in the_error(*typed.split()).message


def test_no_file_gives_a_traceback(samples):
    rng = random.Random(0)
    headings = ["grid", "paired", "points", "random", "samples", "sample_seed", "seeds", "fixed", "defaults", "hydra"]
    names = ["run.seed", "optim.lr", "optim", "model", "~optim.lr", "native.verl.x", "run.name", "''", "1", "sweeper"]
    words = ["2", "-1", "0.5", ".inf", "null", "tiny", "'1,2'", "'interval(1,3)'", "'range(0,nan)'", "'{lr:1}'", "''"]

    def node(depth):
        if depth == 0 or rng.random() < 0.2:
            return rng.choice(words)
        if rng.random() < 0.35:
            return f"[{', '.join(node(depth - 1) for _ in range(rng.randint(0, 2)))}]"
        return "{" + ", ".join(f"{name}: {node(depth - 1)}" for name in rng.sample(names, rng.randint(0, 2))) + "}"

    for _ in range(samples(150, 4000)):
        text = "\n".join(f"{heading}: {node(rng.randint(0, 3))}" for heading in rng.sample(headings, rng.randint(1, 2)))
        planned = plan(*TINY, sweep_file(text), *rng.choice([[], ["sweep.samples=2"], ["optim.lr=1,2"]]))
        assert planned.runs or planned.is_refused(launching=False), text


@pytest.mark.parametrize(
    "text",
    [
        "grid:\n  optim.lr: range(0.0, 1e30, 0.5)",
        "seeds: 1000000000000",
        "random: {optim.lr: 'interval(1,2)'}\nsamples: 1000000000000",
        "random: {optim.lr: 'interval(1,2)'}\nsamples: 1001\nseeds: 100",
        "paired: {optim.lr: range(400), run.steps: range(400)}\nseeds: 251",
        "points: [optim.lr: 1, optim.lr: 2]\ngrid: {model: glob(*), run.seed: range(5000)}",
    ],
)
def test_too_many_points_are_refused_before_any_is_built(text, monkeypatch):
    monkeypatch.delattr(Composer, "compose")
    found = the_error(sweep_file(text))
    assert (found.code, "mine.yaml" in found.message) == ("sweep-too-large", True)


def test_the_limit_is_on_what_is_left_after_pinning():
    chosen = sweep_file("grid: {run.steps: 'range(1,1002)'}\nseeds: 100")
    assert sum(1 for _ in expand([chosen, "run.steps=range(1,1001)"], Catalog.discover()).points()) == 100_000
    assert the_error(chosen).code == "sweep-too-large"


def test_an_axis_that_would_change_nothing_and_a_rounding_error_are_reported():
    assert findings(*HEADLINE, f"{UPPER}=0.2,0.28", multirun=True, code="inert-axis")
    assert not findings(*HEADLINE, "sweep=clamp_eps", code="inert-axis")
    (inexact,) = findings(*TINY, f"{BETA}=range(0.1,0.4,0.1)", multirun=True, code="inexact-range")
    assert f"={0.1 + 0.2} " in inexact.message
    assert not findings(*TINY, f"{BETA}=range(0,1,0.25)", multirun=True, code="inexact-range")


def test_a_point_is_not_taken_for_an_earlier_one_whose_value_is_only_equal():
    refusal = the_error(*TINY, "model.lora.rank=1,true", multirun=True)
    assert (refusal.code, refusal.keys) == ("bad-value", ("model.lora.rank",))
