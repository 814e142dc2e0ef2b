"""The process that calls a reward function: `python reward_worker.py FILE FUNCTION PACKAGE TIMEOUT`.

It answers each line of JSON on its input with one on its output. It imports nothing of rlrun's, and no module that
has a namesake beside it.
"""

from __future__ import annotations

import asyncio
import faulthandler
import importlib.machinery
import importlib.util
import inspect
import json
import math
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, TextIO

Reply = dict[str, Any]
Reward = Callable[[str, Any, "Row"], Any]

_HEARTBEAT_SECONDS = 0.25


class Row(dict[str, Any]):
    """Its columns are in lower case, and are found in any."""

    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self[name.lower()]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or super().__contains__(str(name).lower())

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def main(path: str, name: str, package: str, timeout: float) -> None:
    # Whatever the reward prints belongs in the log, not among the replies.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    sys.path[0], sys.dont_write_bytecode = os.path.dirname(path), True

    def send(reply: Reply) -> None:
        replies.write(json.dumps(reply) + "\n")

    try:
        function = getattr(_load(path, package), name)
        reward = _with_three_arguments(function, name)
    except BaseException as problem:
        send({**_raised(problem), "lacks_module": isinstance(problem, ImportError)})
        return
    is_async = inspect.iscoroutinefunction(function)
    send({"is_async": is_async})
    if is_async:
        asyncio.run(_serve_together(reward, requests, send, timeout))
    else:
        _serve_in_turn(reward, requests, send, timeout)


def _load(path: str, package: str) -> Any:
    folder, stem = os.path.split(path.removesuffix(".py"))
    if not package:
        return _execute(f"{stem}_reward" if stem in sys.modules else stem, path)
    if os.path.isfile(init := os.path.join(folder, "__init__.py")):
        _execute(package, init)
    else:
        spec = importlib.machinery.ModuleSpec(package, None)
        spec.submodule_search_locations = [folder]
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(package if path == init else f"{package}.{stem}")


def _execute(name: str, path: str) -> Any:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _with_three_arguments(function: Any, name: str) -> Reward:
    signature = inspect.signature(function)

    def takes(*arguments: object, **named: object) -> bool:
        try:
            signature.bind(*arguments, **named)
        except TypeError:
            return False
        return True

    if {"solution_str", "ground_truth"} <= signature.parameters.keys():
        # One that was written for verl would take three arguments too, and misread them.
        columns = signature.parameters.keys() & {"data_source", "extra_info"}
        return lambda response, answer, row: function(
            solution_str=response, ground_truth=answer, **{column: row.get(column) for column in columns}
        )
    if "row" in signature.parameters and takes("", "", row={}):
        return lambda response, answer, row: function(response, answer, row=row)
    if takes("", ""):
        return lambda response, answer, _: function(response, answer)
    if takes("", "", {}):
        return lambda response, answer, row: function(response, answer, row)
    raise TypeError(f"{name}{signature} must take (response, answer) or (response, answer, row)")


def _serve_in_turn(reward: Reward, requests: TextIO, send: Callable[[Reply], None], timeout: float) -> None:
    loop = asyncio.new_event_loop()
    for line in requests:
        number, response, (answer, row) = _parse(line)
        # Unlike a signal or a thread, this also ends a call that holds the GIL, and it logs where that was.
        faulthandler.dump_traceback_later(timeout, exit=True)
        try:
            value = reward(response, answer, Row(row))
            reply = _scored(loop.run_until_complete(value) if inspect.isawaitable(value) else value)
        except BaseException as problem:
            reply = _raised(problem)
        faulthandler.cancel_dump_traceback_later()
        send({"number": number, **reply})


async def _serve_together(reward: Reward, requests: TextIO, send: Callable[[Reply], None], timeout: float) -> None:
    async def call(response: str, answer: Any, row: Row) -> Reply:
        try:
            return _scored(await reward(response, answer, row))
        except (Exception, SystemExit) as problem:
            return _raised(problem)

    async def serve(line: str) -> None:
        number, response, (answer, row) = _parse(line)
        try:
            reply = await asyncio.wait_for(call(response, answer, Row(row)), timeout)
        except asyncio.TimeoutError:
            reply = {"failure": "timed_out"}
        send({"number": number, **reply})

    async def end_if_blocked() -> None:
        while True:
            faulthandler.dump_traceback_later(timeout + 2 * _HEARTBEAT_SECONDS, exit=True)
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    tasks = {asyncio.create_task(end_if_blocked())}
    while line := await asyncio.to_thread(requests.readline):
        tasks.add(task := asyncio.create_task(serve(line)))
        task.add_done_callback(tasks.discard)


def _parse(line: str) -> tuple[int, str, Any]:
    number, response, problem = json.loads(line)
    return number, response, json.loads(problem)


def _scored(value: object) -> Reply:
    parts = value if isinstance(value, Mapping) else {"score": value}
    numbers = {str(name): number for name, part in parts.items() if (number := _finite(part)) is not None}
    if "score" not in numbers:
        return {"failure": "not_a_number", "message": f"returned {value!r}"}
    return {"score": numbers.pop("score"), "extras": numbers}


def _finite(value: Any) -> float | None:
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None


def _raised(problem: BaseException) -> Reply:
    """The place is the innermost one in the user's own files."""
    places: list[tuple[str | None, int | None]] = [
        (frame.filename, frame.lineno) for frame in traceback.extract_tb(problem.__traceback__)
    ]
    text = str(problem)
    if isinstance(problem, SyntaxError):
        places, text = [*places, (problem.filename, problem.lineno)], problem.msg
    folder = os.path.dirname(sys.argv[1]) + os.sep
    own = [f" at {file.removeprefix(folder)}, line {line}" for file, line in places if file and file.startswith(folder)]
    return {"failure": "raised", "message": f"raised {type(problem).__name__}{''.join(own[-1:])}: {text}"}


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], float(sys.argv[4]))
    os._exit(0)  # A thread that the reward left behind must not keep this process.
