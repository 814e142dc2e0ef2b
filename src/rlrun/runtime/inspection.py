"""Asks a framework about itself, in its own interpreter: `python inspection.py INSPECTOR QUESTION ANSWER`.

The inspector is a backend's file. Its `describe(install)` gives the framework's version and keys, and its `parse(case)`
raises if the framework refuses a command, or NotImplementedError if it cannot tell. Its `read(install)` describes the
source in `install["folders"]`, and imports none of it. This imports nothing of rlrun's, and no module that has a
namesake beside it.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
import tempfile
import traceback
from types import ModuleType
from typing import IO, Any


def main(inspector: str, question_file: str, answer_file: str) -> None:
    sys.path[0], sys.dont_write_bytecode = os.path.dirname(inspector), True
    with open(question_file, encoding="utf-8") as file:
        question = json.load(file)
    answer: dict[str, Any]
    try:
        module = importlib.import_module(os.path.basename(inspector).removesuffix(".py"))
        if "cases" in question:
            # A real file, and one for all cases: an import may hand stderr to faulthandler, or to a logger.
            with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as stderr:
                answer = {"verdicts": [_verdict(module, case, stderr) for case in question["cases"]]}
        else:
            answer = module.read(question) if "folders" in question else module.describe(question)
    except (Exception, SystemExit) as problem:
        answer = {"problem": _describe(problem)}
    with open(answer_file, "w", encoding="utf-8") as file:
        json.dump(answer, file, default=str)


def _verdict(module: ModuleType, case: dict[str, Any], stderr: IO[str]) -> dict[str, Any]:
    before = dict(os.environ)
    stderr.seek(0)
    stderr.truncate()
    os.environ.update(case["variables"])
    try:
        with contextlib.redirect_stderr(stderr):
            return {"remarks": list(module.parse(case) or ())}
    except NotImplementedError as problem:
        return {"unchecked": str(problem)}
    except ImportError as problem:  # A login node may lack what only a GPU node has.
        return {"unchecked": _describe(problem)}
    except SystemExit as problem:  # argparse says why on its way out.
        stderr.seek(0)
        return {"refused": stderr.read().strip().rpartition("\n")[2] or _describe(problem)}
    except Exception as problem:
        return {"refused": _describe(problem)}
    finally:
        os.environ.clear()
        os.environ.update(before)


def _describe(problem: BaseException) -> str:
    # A bare `assert` has only its line to show.
    frames = traceback.extract_tb(problem.__traceback__)
    where = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
    return f"{type(problem).__name__}: {str(problem) or (frames[-1].line if frames else '')}{where}"


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # A framework may leave threads behind.
