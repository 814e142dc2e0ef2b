import contextlib
import json
import os
import pty
import random
import re
import select
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rlrun.cli.completion import shells
from rlrun.cli.completion.shells import candidates
from rlrun.cli.main import COMMANDS, main
from rlrun.config import keys
from rlrun.store.freeze import freeze
from tests.helpers import AWKWARD, TINY, job, plan, require_rig, write, write_site

NASTY_NAMES = ["a$(touch pwned)", "b`touch pwned`", "c'; touch pwned; '", 'd"; touch pwned; "', "e!!*:=@ é", "f\\"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def offered(line):
    typed = shells.split_line(line)
    return [candidate.text for candidate in candidates(typed.before, typed.word)]


class Shell:
    """An interactive shell on a terminal, in which `train` and `rlrun` print the words that they get."""

    def __init__(self, name):
        self.terminal, other_end = pty.openpty()
        flags = {"bash": ["--norc", "--noprofile", "-i"], "zsh": ["-f", "-i"]}[name]
        home = os.environ["XDG_CACHE_HOME"]
        env = {**os.environ, "HOME": home, "ZDOTDIR": home, "TERM": "vt100", "LC_ALL": "C.UTF-8", "COLUMNS": "400"}
        login = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"
        self.process = subprocess.Popen([sys.executable, "-c", login, name, *flags], stdin=other_end, env=env)
        os.close(other_end)
        setup = f"""
            eval "$({shlex.quote(sys.executable)} -m rlrun completion {name})"
            train() {{ printf '\\002'; printf '%s\\037' "$@"; printf '\\003'; }}
            rlrun() {{ train "$@"; }}
        """
        self.enter(f"source {shlex.quote(str(write(Path(home, 'setup'), setup)))}; train")

    def enter(self, keys):
        """The words that the command got once these keys were pressed."""
        os.write(self.terminal, f"{keys}\n".encode())
        shown = b""
        while not (printed := re.search(b"\x02(.*)\x03", shown, re.DOTALL)):
            assert select.select([self.terminal], [], [], 60)[0], shown
            shown += os.read(self.terminal, 65_536)
        return printed[1].decode().split("\x1f")[:-1]


@pytest.fixture(params=["bash", "zsh"])
def shell(request):
    require_rig(shutil.which(request.param), f"{request.param} is not installed")
    started = Shell(request.param)
    yield started
    started.process.kill()
    started.process.wait()
    os.close(started.terminal)


@pytest.mark.heavy
def test_a_real_shell_completes(shell):
    write("conf/model/mine.yaml", "")
    write("other dir/env/theirs.yaml", "")
    run = job(*TINY, "run.name='eps=0.2:a b'")
    freeze(run, fresh=False)
    # The X shows whether a space was added.
    lines = {
        "rlrun expl\tX": "explain X",
        "train --dry\tX": "--dry-run X",
        "rlrun train hardw\t=1x1l\tX": "train hardware=1x1l40s X",
        "train experi\ttrav\tX": "experiment=travelplanner X",
        "train opt\tsch\tcos\tX": "optim.schedule=cosine X",
        "train +algorithm.normalize\tf\t": "+algorithm.normalize_by_std=false",
        "train -m backend=ve\t,sk\t,slime": "-m backend=verl,skyrl,slime",
        "train model=min\t": "model=mine",
        "train --config-dir oth\t env=the\t": "--config-dir 'other dir/' env=theirs",
        "train --cfg=\tX": "--cfg=job X",
        "train 'model=tin\t": "model=tiny",
        "train model=tin --json\x02\x02\x02\x02\x02\x02\x02\t": "model=tiny --json",
        "train run.name=é env=cop\t": "run.name=é env=copy",
        "train env.train_data=oth\te\tt\t": "'env.train_data=other dir/env/theirs.yaml'",
        "train nothing=\tX": "nothing=X",
        f"rlrun diff {run.id[:5]}\teps=0.2:\t": f"diff {run.id} 'eps=0.2:a b'",
    }
    assert {keys: shell.enter(keys) for keys in lines} == {keys: shlex.split(words) for keys, words in lines.items()}


def test_file_names_stay_text_in_a_real_shell(shell):
    for name in [*NASTY_NAMES, "g (1)", "g$(touch pwned)", "h\ntouch pwned"]:
        Path(name).touch()
    write("argparse.py", "open('pwned', 'w')")
    for name in NASTY_NAMES:
        start = name[0] if name[0] != "a" else "a\\$"
        assert shell.enter(f"train model.path=./{start}\t") == [f"model.path=./{name}"]
    assert shell.enter("train 'model.path=./b\t") == ["model.path=./b`touch pwned`"]
    assert shell.enter("train model.path=./h\t") == ["model.path=./h"]
    assert shell.enter("train model.path=./g\\$\t") == ["model.path=./g$(touch pwned)"]
    assert shell.enter("train --config-dir '$(touch pwned)' --dry\t")[-1] == "--dry-run"
    assert not Path("pwned").exists()


def test_bash_reads_back_any_name_that_it_is_offered(samples):
    rng = random.Random(0)
    for number in range(samples(60, 1000)):
        name = "".join(rng.choices(AWKWARD.replace(",", ""), k=rng.randint(1, 12)))
        write(f"{number}/{name}", "")
        start = f"model.path={number}/"
        for typed, closer in ((start, ""), (f"{start}\\", ""), (f"'{start}", "'"), (f'"{start}', '"')):
            replies = shells.bash_replies(f"train {typed}", typed)
            assert replies or closer
            for reply in replies:
                read = subprocess.run(["bash", "-c", f"printf %s {reply}{closer}"], capture_output=True, text=True)
                assert read.stdout == start + name
    assert not Path("pwned").exists()


def test_any_half_typed_line_is_answered(samples):
    rng = random.Random(0)
    pieces = [*AWKWARD, "model", "--root", "--config-dir", "--cfg", "-m", "native.", "--"]
    for _ in range(samples(150, 3000)):
        line = rng.choice(["train ", "rlrun ", "rlrun list ", ""]) + "".join(rng.choices(pieces, k=rng.randint(0, 6)))
        assert all(text.startswith(shells.split_line(line).word) for text in offered(line))


@pytest.mark.parametrize("command", COMMANDS)
def test_the_flags_are_those_of_the_help(command, capsys):
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
    described = re.findall(r"(?m)^  (-\S+(?: \S+)*)", capsys.readouterr().out.partition("options:")[2])
    assert set(offered(f"rlrun {command} --")) == set(re.findall(r"--[\w-]+", " ".join(described))) != set()


def test_the_options_are_those_that_list_shows(rlrun):
    write("conf/model/mine.yaml", "")
    write("shared/env/theirs.yml", "")
    for group, options in rlrun("list", "--json", "--config-dir", "shared").json.items():
        assert offered(f"train -cd shared {group}=") == sorted(f"{group}={option}" for option in options)
    assert offered("rlrun list ha") == ["hardware"]


def test_every_key_is_reached_a_level_at_a_time():
    def below(start):
        for text in offered(f"train {start}"):
            yield from below(text) if text.endswith(".") and text != start else [text]

    assert {f"{key}=" for key in keys.FIELDS} <= set(below(""))
    assert offered("train model.l") == ["model.lora."]
    assert offered("train native.v") == ["native.verl."]
    assert offered("train ~optim.grad") == ["~optim.grad_clip"]


def test_values_are_listed_once():
    assert offered("train -m algorithm.kl_estimator=k2,") == [f"algorithm.kl_estimator=k2,k{n}" for n in (1, 3)]
    assert offered("train rollout.engine=") == [f"rollout.engine={name}" for name in ("null", "sglang", "vllm")]
    assert offered("train optim.lr=") == []


@pytest.mark.parametrize("command", ["status", "logs", "cancel", "resume", "report", "diff"])
def test_runs_and_sweeps_are_completed(command):
    jobs = [run.job for run in plan(*TINY, "run.seed=1,2", "run.root=there", multirun=True).runs]
    for one in jobs:
        freeze(one, fresh=False)
    write("there/damaged/run.json", "{")
    expected = {word for one in jobs for word in (one.id, one.name, one.sweep.id, one.sweep.name)}
    assert expected <= set(offered(f"rlrun {command} --root there "))
    assert offered(f"rlrun {command} there/{jobs[0].id[:9]}") == [f"there/{jobs[0].id}/"]


def test_runs_are_looked_for_where_train_would_put_them(monkeypatch):
    for root in ("outputs", "edited", "first", "second"):
        write(f"{root}/in_{root}/run.json", "{}")
    write("conf/algorithm/grpo.yaml", "")
    assert offered("rlrun diff in_") == ["in_outputs"]
    write("conf/algorithm/grpo.yaml", f"# @package _global_\nrun: {{root: {os.path.abspath('edited')}}}")
    assert offered("rlrun diff in_") == ["in_edited"]
    write_site("run: {root: '${oc.env:SCRATCH}'}")
    for root in ("first", "second"):
        monkeypatch.setenv("SCRATCH", os.path.abspath(root))
        assert offered("rlrun diff in_") == [f"in_{root}"]


def test_a_new_file_is_offered_at_once():
    assert offered("train model=mi") == []
    write("conf/model/mine.yaml", "")
    assert offered("train model=mi") == ["model=mine"]
    write("conf/model/mist.yaml", "")
    write("conf/cluster/east.yaml", "")
    assert offered("train model=mi") == ["model=mine", "model=mist"]
    assert offered("train cluster=") == ["cluster=east"]


@pytest.mark.parametrize("content", ["{", "[]", json.dumps({"question": 1})])
def test_a_damaged_or_unwritable_cache_changes_no_answer(content, monkeypatch):
    write(Path(os.environ["XDG_CACHE_HOME"], "rlrun/completion/vocabulary.json"), content)
    assert offered("train env=cop") == ["env=copy"]
    monkeypatch.setenv("XDG_CACHE_HOME", str(write("a_file", "")))
    assert offered("train env=cop") == ["env=copy"]


@pytest.mark.parametrize("line", [b"train env=cop\0cop", b"rlrun diff co\0co"])
def test_a_second_tab_imports_no_large_library(line):
    write("outputs/copy/run.json", "{}")
    command = [sys.executable, "-X", "importtime", "-P", "-m", "rlrun", "completion", "bash", "--answer"]
    first, second = (subprocess.run(command, input=line, capture_output=True) for _ in range(2))
    assert first.stdout == second.stdout == b"copy \n"
    assert b"hydra" in first.stderr
    assert not re.search(b"hydra|pydantic|omegaconf", second.stderr)
