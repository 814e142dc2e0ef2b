import contextlib
import os
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from rlrun.config.overrides import format_value, literal
from rlrun.plan.planner import Request, make_plan
from rlrun.runtime.checkpoints import Pruner, Retention
from rlrun.runtime.metrics import read_rows

ROOT = Path(__file__).parents[1]
RIGS = ROOT / "tests" / "rigs"
USE_RIGS = True
TRAIN = [sys.executable, "-m", "rlrun", "train"]
TINY = ("model=tiny", "env=copy")
HEADLINE = ("model=nemotron5_56b", "env=dapo", "hardware=2x8h100")
AWKWARD = "a b,c='d' \"é\" $(touch pwned) `touch pwned` ;&|*?[x]{y}\\ #~!%"


def plan(*overrides, **options):
    return make_plan(Request(overrides=overrides, **options))


def job(*overrides, **options):
    """The one job of a plan that has no error."""
    planned = plan(*overrides, **options)
    errors = [finding.message for finding in planned.all_findings() if finding.level == "error"]
    assert not errors, errors
    (run,) = planned.runs
    return run.job


def findings(*overrides, level=None, code=None, **options):
    found = plan(*overrides, **options).all_findings()
    return [finding for finding in found if level in (None, finding.level) and code in (None, finding.code)]


def the_error(*overrides, **options):
    (finding,) = findings(*overrides, level="error", **options)
    return finding


def typed(key, text):
    return f"{key}={format_value(literal(text))}"


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path.absolute()


def write_site(text):
    return write(Path(os.environ["XDG_CONFIG_HOME"], "rlrun", "site.yaml"), text)


def megatron_flags(args):
    """Each flag's values. A flag that is given twice is a fault."""
    flags = {}
    for word in args:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            assert name not in flags
            flags[name] = [value] if equals else []
        else:
            flags[name].append(word)
    return flags


def numbers_as_numbers(flags):
    def read(word):
        try:
            return float(word)
        except ValueError:
            return word

    return {name: [read(word) for word in words] for name, words in flags.items()}


def require_rig(is_present, reason):
    if not USE_RIGS:
        pytest.skip("--fast uses no rig")
    if not is_present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def wait_until(condition, seconds=180, every=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(every)
    return result


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def fixed(code, *overrides, **options):
    """The first finding of this code, once its own fix has been seen to remove it and to bring no new error."""
    before = plan(*overrides, **options).all_findings()
    finding = next((finding for finding in before if finding.code == code), None)
    assert finding, [f"{other.code}: {other.message}" for other in before]
    fix = finding.fix
    assert fix, finding.message
    after = plan(*overrides, *fix, **options).all_findings()
    assert [other.message for other in after if (other.code, other.keys) == (code, finding.keys)] == [], fix
    known = {(other.code, other.keys) for other in before}
    assert [other.message for other in after if other.level == "error" and (other.code, other.keys) not in known] == []
    return finding


def prune(layout, run_dir, marker, keep, keep_every=None):
    """As the supervisor does once there is a new checkpoint."""
    file = run_dir / marker.file
    newest = file.read_text()
    file.unlink()
    pruner = Pruner(run_dir, marker, Retention(layout, keep, keep_every))
    file.write_text(newest)
    pruner.finish()


def untimed_rows(run_dir):
    """A run's metrics, without the one that depends on the clock."""
    return [{name: value for name, value in row.items() if name != "seconds"} for row in read_rows(run_dir)]
