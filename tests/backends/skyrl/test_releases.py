"""Each release of SkyRL, from its wheel: its table is true, and its own parser takes what rlrun accepts there."""

import itertools
import random

import pytest

from rlrun.backends.native.table import format_entries
from rlrun.backends.skyrl.versions import VERSIONS
from rlrun.config.catalog import Catalog
from tests.backends.skyrl.test_parser import SKYRL, assert_resolves_as_meant, valid_jobs
from tests.helpers import job, the_error, typed
from tests.rigs import key_tables
from tests.rigs.skyrl_client import RIG, ask, folder_of

pytestmark = pytest.mark.heavy

RECORDED = [version.name for version in VERSIONS]
PYTHON = typed("backend.python", str(RIG / "env/bin/python"))
EXTRAS = [
    ["optim.warmup_steps=7", "optim.weight_decay=0.1", "optim.grad_clip=0.5", "run.seed=3"],
    ["algorithm.kl_beta=0.02", "optim.micro_batch_size=2", "optim.adam_beta2=0.95", "optim.schedule=cosine"],
    ["rollout.eval_temperature=0.6", "rollout.eval_samples=4", "model.parallel.context=2", "algorithm.tis_cap=2"],
]


def choosing(version):
    return f"backend.version={version}" if version in RECORDED else typed("backend.checkout", str(folder_of(version)))


@pytest.mark.parametrize("version", RECORDED)
def test_a_recorded_table_is_what_its_wheel_gives(version):
    ((file, text),) = key_tables.tables_of("skyrl", folder_of(version)).items()
    assert (file.stem, file.read_text()) == (version, text)


def test_reading_the_files_gives_the_keys_that_importing_does():
    declared = {name: entry[:2] for name, entry in VERSIONS[0].table().entries.items() if not name.startswith("@")}
    assert format_entries(declared) == format_entries(ask("0.4.0", keys=True)["keys"])


@pytest.mark.usefixtures("presets_are_read_once")
@pytest.mark.parametrize("version", ["0.5.0", "0.3.0", pytest.param("0.2.0", marks=pytest.mark.slow)])
def test_a_releases_parser_takes_the_presets_and_means_what_the_run_says(version, samples):
    """`test_parser.py` does the same for 0.4.0 and 0.3.1."""
    catalog, rng = Catalog(), random.Random(version)
    every = list(itertools.product(catalog.options("model"), catalog.options("algorithm"), ("gsm8k", "dapo")))
    first = [("qwen3_8b", algorithm, "gsm8k") for algorithm in catalog.options("algorithm")]
    jobs = []
    for model, algorithm, env in (*first, *rng.sample(every, samples(10, len(every)))):
        preset = ("backend=skyrl", f"model={model}", f"algorithm={algorithm}", f"env={env}", "hardware=4x8h100")
        for extra in ([], rng.choice(EXTRAS)):
            jobs += valid_jobs(*preset, choosing(version), *extra)
    assert {planned.run.algorithm.name for planned in jobs} == {*catalog.options("algorithm")}
    for planned in jobs:
        assert planned.run.backend.version == version
        assert_resolves_as_meant(planned)


@pytest.mark.parametrize("version", RECORDED)
def test_a_pristine_install_gives_the_id_and_arguments_of_its_table(version):
    recorded, installed = (
        job(*SKYRL, one) for one in (f"backend.version={version}", typed("backend.checkout", str(folder_of(version))))
    )
    assert installed.run.installed
    assert (installed.id, installed.command.args) == (recorded.id, recorded.command.args)
    assert installed.command.variables.items() > recorded.command.variables.items()
    assert installed.command.variables.keys() - recorded.command.variables.keys() == {
        "PYTHONPATH",
        "SKYRL_PYTHONPATH_EXPORT",
    }


@pytest.mark.parametrize(("version", "package"), [("0.4.0", "skyrl.train"), ("0.3.1", "skyrl_train")])
def test_the_asked_version_chooses_between_two_packages_in_one_interpreter(version, package):
    both = typed("backend.variables.PYTHONPATH", str(folder_of("0.3.1")))
    planned = job(*SKYRL, PYTHON, both, f"backend.version={version}")
    assert planned.run.installed.version == version
    assert planned.command.entrypoint == f"{package}.entrypoints.main_base"


def test_what_a_release_has_no_key_for_is_refused():
    refusal = the_error(*SKYRL, choosing("0.2.0"), "optim.micro_batch_tokens=8192")
    assert (refusal.code, refusal.keys[0]) == ("unsupported", "optim.micro_batch_tokens")
