"""Puts argument lists before megatron-core's own parser and validators, on a CPU, as `--deep` does.

    python megatron_parser.py MEGATRON_FOLDER < cases.json

A case is {"args", "variables", "world_size"}. Each gets one JSON line: {"resolved": {...}} or {"refused": why}.
"""

import argparse
import contextlib
import gc
import importlib
import io
import json
import os
import sys
from pathlib import Path

sys.path += [str(Path(__file__).parents[2] / f"src/rlrun/backends/{name}/adapter") for name in ("megatron", "native")]
import rlrun_megatron_inspector as inspector


def resolve(case):
    os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
    os.environ.update(case["variables"])
    return vars(inspector.resolve(case["args"], case["world_size"]))


def verdict(answer, case):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            return answer(case)
        except SystemExit:
            return {"refused": output.getvalue().strip().splitlines()[-1]}
        except Exception as problem:
            return {"refused": f"{type(problem).__name__}: {problem}"}


def answer_each_case(answer):
    with contextlib.redirect_stdout(io.StringIO()):
        arguments = inspector.load(sys.argv[1])
    # Building the parser is most of a case's time, and each child gets its own copy.
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    arguments.add_megatron_arguments = lambda _: parser
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    gc.freeze()
    for case in json.load(sys.stdin):
        # Megatron keeps global state, so each case gets a process of its own.
        if (child := os.fork()) == 0:
            print(json.dumps(verdict(answer, case), default=str), flush=True)
            os._exit(0)
        os.waitpid(child, 0)


if __name__ == "__main__":
    answer_each_case(lambda case: {"resolved": resolve(case)})
