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
Reward = Callable[[str, Any, dict[str, Any], str], Any]

_HEARTBEAT_SECONDS = 0.25
_PLACES = ("response", "answer", "row")
_VERL_COLUMNS = ("data_source", "extra_info")
_NAMES = {
    "response": "response completion output prediction pred generation reply solution_str predict_str model_output",
    "answer": "answer ground_truth gt gold label target reference expected truth",
    "prompt": "prompt question query",
    "row": "row",
    **{column: column for column in _VERL_COLUMNS},
}
_MEANINGS = {name: meaning for meaning, names in _NAMES.items() for name in names.split()}


class Row(dict[str, Any]):
    """A dataset row whose columns are stored in lower case, and looked up in any case."""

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
        function = getattr(load(path, package), name)
        reward = _bind(function, name)
    except BaseException as problem:
        send({**raised(problem), "lacks_module": isinstance(problem, ImportError)})
        return
    is_async = inspect.iscoroutinefunction(function)
    send({"is_async": is_async})
    if is_async:
        asyncio.run(_serve_together(reward, requests, send, timeout))
    else:
        _serve_in_turn(reward, requests, send, timeout)


def load(path: str, package: str) -> Any:
    folder, stem = os.path.split(path.removesuffix(".py"))
    if not package:
        return _execute(f"{stem}_reward" if stem in sys.modules else stem, path)
    init = os.path.join(folder, "__init__.py")
    if os.path.isfile(init):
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


def meanings(signature: inspect.Signature, name: str) -> tuple[dict[str, str], tuple[str, ...]]:
    """Return what each parameter gets, and what `*args` does. An unknown name gets what its position stands for."""
    kinds = inspect.Parameter
    parameters = [one for one in signature.parameters.values() if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    named: dict[str, str] = {}
    for place, one in enumerate(parameters):
        meaning, is_optional = _MEANINGS.get(one.name), place >= 2 and one.default is not kinds.empty
        is_a_setting = is_optional and (meaning in named.values() or isinstance(one.default, str))
        if meaning and not is_a_setting:
            named[one.name] = meaning
    places = dict(zip((one.name for one in parameters if one.kind != kinds.KEYWORD_ONLY), _PLACES, strict=False))
    wanted = named | {
        one.name: places.get(one.name, "")
        for place, one in enumerate(parameters)
        if one.name not in named and (one.default is kinds.empty or (place < 2 and one.name in places))
    }
    takes_varargs = any(one.kind == one.VAR_POSITIONAL for one in signature.parameters.values())
    rest = _PLACES[len(places) : 2] if takes_varargs else ()
    given = [*wanted.values(), *rest]
    is_reordered = any(places.get(one, meaning) != meaning for one, meaning in named.items())
    if "" in given or "response" not in given or len(set(given)) < len(given) or (is_reordered and wanted != named):
        raise TypeError(
            f"rlrun cannot tell what {name}{signature} takes. Name its parameters from response, answer, prompt and "
            "row, in any order"
        )
    return wanted, rest


def _bind(function: Any, name: str) -> Reward:
    signature, kinds = inspect.signature(function), inspect.Parameter
    parameters = [one for one in signature.parameters.values() if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    wanted, rest = meanings(signature, name)

    def reward(response: str, answer: Any, row: dict[str, Any], prompt: str) -> Any:
        values = {"response": response, "answer": answer, "row": Row(row), "prompt": prompt}
        values |= {column: row.get(column) for column in _VERL_COLUMNS}
        arguments = {one.name: values[wanted[one.name]] if one.name in wanted else one.default for one in parameters}
        in_order = [arguments.pop(one.name) for one in parameters if one.kind != kinds.KEYWORD_ONLY]
        return function(*in_order, *(values[meaning] for meaning in rest), **arguments)

    return reward


def _serve_in_turn(reward: Reward, requests: TextIO, send: Callable[[Reply], None], timeout: float) -> None:
    loop = asyncio.new_event_loop()
    for line in requests:
        number, arguments = _parse(line)
        # Unlike a signal or a thread, this also ends a call that holds the GIL, and it logs where that was.
        faulthandler.dump_traceback_later(timeout, exit=True)
        try:
            value = reward(*arguments)
            reply = scored(loop.run_until_complete(value) if inspect.isawaitable(value) else value)
        except BaseException as problem:
            reply = raised(problem)
        faulthandler.cancel_dump_traceback_later()
        send({"number": number, **reply})


async def _serve_together(reward: Reward, requests: TextIO, send: Callable[[Reply], None], timeout: float) -> None:
    async def call(arguments: list[Any]) -> Reply:
        try:
            return scored(await reward(*arguments))
        except (Exception, SystemExit) as problem:
            return raised(problem)

    async def serve(line: str) -> None:
        number, arguments = _parse(line)
        try:
            reply = await asyncio.wait_for(call(arguments), timeout)
        except asyncio.TimeoutError:
            reply = {"failure": "timed_out"}
        send({"number": number, **reply})

    async def end_if_blocked() -> None:
        while True:
            faulthandler.dump_traceback_later(timeout + 2 * _HEARTBEAT_SECONDS, exit=True)
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    tasks = {asyncio.create_task(end_if_blocked())}
    while line := await asyncio.to_thread(requests.readline):
        task = asyncio.create_task(serve(line))
        tasks.add(task)
        task.add_done_callback(tasks.discard)


def _parse(line: str) -> tuple[int, list[Any]]:
    number, response, problem = json.loads(line)
    return number, [response, *json.loads(problem)[:3]]


def scored(value: object) -> Reply:
    parts = value if isinstance(value, Mapping) else {"score": value}
    converted = ((str(name), _number(part)) for name, part in parts.items())
    numbers = {name: number for name, number in converted if number is not None}
    if not math.isfinite(numbers.get("score", math.nan)):
        return {"failure": "not_a_number", "message": f"returned {value!r}"}
    return {"score": numbers.pop("score"), "extras": numbers}


def _number(value: Any) -> float | None:
    try:
        math.isnan(value)  # Unlike `float`, this refuses text.
        return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None


def raised(problem: BaseException) -> Reply:
    text = problem.msg if isinstance(problem, SyntaxError) else str(problem)
    return {"failure": "raised", "message": f"raised {type(problem).__name__}{place_of(problem)}: {text}"}


def place_of(problem: BaseException) -> str:
    """Name an exception's innermost location in the user's own files, if it has one."""
    places: list[tuple[str | None, int | None]] = [
        (frame.filename, frame.lineno) for frame in traceback.extract_tb(problem.__traceback__)
    ]
    if isinstance(problem, SyntaxError):
        places.append((problem.filename, problem.lineno))
    folder = os.path.dirname(sys.argv[1]) + os.sep
    own = [f" at {file.removeprefix(folder)}, line {line}" for file, line in places if file and file.startswith(folder)]
    return "".join(own[-1:])


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], float(sys.argv[4]))
    os._exit(0)  # A thread that the reward left behind must not keep this process.
