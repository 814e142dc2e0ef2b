"""The manual's pages, and a reader who types what they show. docs/architecture.md has the rules."""

import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from itertools import takewhile
from typing import NamedTuple
from unittest import mock

from rlrun.store.freeze import freeze
from tests.helpers import ROOT, plan, write
from tests.importer.examples import VERL
from tests.report.planting import rewrite

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SITE_FILE = "~/.config/rlrun/site.yaml"
READS_RUNS = ("status", "logs", "cancel", "resume", "report", "clean")
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    """A fenced code block of a page."""

    language: str
    text: str

    @property
    def file(self):
        """The file name in the comment on its first line, if there is one."""
        named = re.match(r"# (\S+\.(?:yaml|py))\b", self.text)
        return named and named[1]

    def commands(self):
        """Return each command, with the output that the page shows for it or None."""
        text = textwrap.dedent(self.text)
        if self.language == "console":
            assert text.startswith("$ "), "a console block starts with a command"
            return [tuple(part.split("\n", 1)) for part in re.split(r"(?m)^\$ ", text)[1:]]
        if self.language == "sh":
            lines = text.replace("\\\n", "").splitlines()
            return [(line, None) for line in lines if line.strip() and not line.startswith("#")]
        assert self.language in ("yaml", "yml", "toml", "json", "python", "text"), "a block needs a known language"
        assert not re.search(r"(?m)^(\$ )?(train|rlrun) ", text), "commands belong in sh or console blocks"
        return []


def blocks(text):
    return [Block(*found) for found in _FENCED.findall(text)]


def prose(text):
    return _FENCED.sub("", text)


def assert_shows(shown, printed):
    """Compare output with the page's, ignoring line breaks. `...` on a line of its own matches any lines."""
    pieces = map(_on_one_line, re.split(r"(?m)^\.\.\.$", shown))
    is_same = re.fullmatch(".*".join(map(re.escape, pieces)), _on_one_line(printed))
    assert is_same, f"The manual shows:\n{shown}\nThe command printed:\n{printed}"


def _on_one_line(text):
    return " ".join(text.replace("\\\n", "").split())


def _without_figures(text):
    return re.sub(r"\d+[.:]\d+", "N", text)


class Reader:
    """Runs a page's commands, in a folder with the files that the manual assumes its reader has."""

    def __init__(self, rlrun):
        self._rlrun = rlrun
        self._only_planned = None
        write("train.sh", VERL)
        write("reward.py", "def score(response, answer):\n    return 0\n")
        write("problems.jsonl", "".join(json.dumps({"prompt": f"{n} + 1?", "answer": n + 1}) + "\n" for n in range(99)))
        write("problems.csv", "prompt,answer\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(99)))

    def follow(self, page):
        for block in blocks(page):
            if block.file and block.file != SITE_FILE:
                write(block.file, block.text)
            for line, shown in block.commands():
                try:
                    self._type(line, shown)
                except AssertionError as problem:
                    problem.add_note(f"At the command: {line}")
                    raise

    def _type(self, line, shown):
        words = shlex.split(line, comments=True)
        variables = dict(word.split("=", 1) for word in takewhile(re.compile(r"[A-Z_]+=").match, words))
        with mock.patch.dict(os.environ, variables):
            match words[len(variables) :]:
                case ["train", *arguments] | ["rlrun", "train", *arguments]:
                    self._train(arguments, shown)
                case ["rlrun", *arguments]:
                    self._run_rlrun(arguments, shown)
                case other:
                    assert shown is None, "this command's output is not compared, so it belongs in an sh block"
                    self._check(other)

    def _check(self, words):
        match words:
            case ["eval", inner] if inner.startswith("$(rlrun "):
                self._run_rlrun(inner.strip("$()").split()[1:], None)
            case ["python", script, *_] if script.startswith("benchmarks/"):
                assert (ROOT / script).is_file()
            case ["python", *arguments]:
                self._run_python(list(takewhile(lambda word: word != "<", arguments)))
            case ["make", target]:
                assert re.search(rf"(?m)^{target}:", (ROOT / "Makefile").read_text())
            case ["pip", "install", target]:
                extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
                assert set(re.findall(r"\w+", target)) <= extras.keys()
            case ["wandb", "sync", *_]:
                pass  # It needs a server.
            case _:
                raise AssertionError("tests/manual.py does not know how to check this command")

    def _train(self, arguments, shown):
        if shown and shown.startswith("error"):
            status, out, err = self._rlrun("train", *arguments, "--dry-run")
            assert status == 2
            assert_shows(f"...\n{shown}...", out + err)
        elif "--dry-run" in arguments:
            self._run_rlrun(["train", *arguments], shown)
        elif shown and "model=tiny" in arguments:
            assert_shows(_without_figures(shown), _without_figures(self._output("train", *arguments)))
        else:
            self._run_rlrun(["train", *arguments, "--dry-run"], shown and shown.partition("...\n")[0] + "...")
            self._only_planned = arguments

    def _run_rlrun(self, arguments, shown):
        if arguments[0] in READS_RUNS:
            self._plant_runs()
        # With no programs and no variables, the doctor finds no SLURM or Ray of this machine's to ask.
        bare = {"PATH": "", "RAY_ADDRESS": "", "RAY_API_SERVER_ADDRESS": ""} if arguments[0] == "doctor" else {}
        with mock.patch.dict(os.environ, bare):
            printed = self._output(*arguments)
        if shown is not None:
            assert_shows(shown, printed)

    def _run_python(self, arguments):
        self._plant_runs()
        ran = subprocess.run([sys.executable, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr

    def _output(self, *arguments):
        status, out, err = self._rlrun(*arguments)
        assert status == 0, out + err
        return out

    def _plant_runs(self):
        """Write finished run folders for the last `train` that was only planned."""
        arguments, self._only_planned = self._only_planned, None
        if arguments is None:
            return
        for number, run in enumerate(plan(*(word for word in arguments if word != "-m"), multirun=True).runs):
            freeze(run.job, fresh=False)
            write(run.job.directory / "logs/attempt-001.log", "made up\n")
            rewrite(run.job.directory, [{"step": run.job.facts.steps, "eval_reward": number % 5 / 5}])
