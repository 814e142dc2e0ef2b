"""The processes that run an env. One loads its code, and forks a worker for each episode that is under way.

A worker serves one episode at a time, so an env that hangs, crashes or reseeds `random` affects no other. It answers
each line of JSON on its socket with one of its own.
"""

from __future__ import annotations

import asyncio
import contextlib
import faulthandler
import gc
import importlib
import inspect
import json
import os
import random
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NoReturn

from .reward_worker import Reply, load, place_of, raised, scored
from .tool_schema import Schema, fault_in, schema_of

GRACE_SECONDS = 5.0
"""What `close` has at least, and how long a call may outlast its deadline before its process is ended."""
_NO_TOOLS = ("reset", "get_reward", "close")


class OutOfTime(BaseException):
    """Raised in an env's code at its deadline. No `except Exception` of the env's catches it."""


class Code:
    """An env's classes and functions."""

    def __init__(self, main: str, settings: Mapping[str, Any]) -> None:
        modules = {main: load(main, settings["package"])}

        def find(file: str, name: str) -> Any:
            path = os.path.join(os.path.dirname(main), file)
            if path not in modules:
                imported = (
                    one for one in list(sys.modules.values()) if getattr(one, "__dict__", {}).get("__file__") == path
                )
                modules[path] = next(imported, None) or _load_beside(path, file, settings["package"])
            return getattr(modules[path], name)

        self.arguments = [settings["url"]] if settings["url"] else []
        self.classes: list[type] = []
        self.functions: dict[str, Callable[..., Any]] = {}
        self.schemas: dict[str, Schema] = {}
        if name := settings["interaction"]:
            self.classes.append(find(os.path.basename(main), name))
            if not (inspect.isclass(self.classes[0]) and hasattr(self.classes[0], "step")):
                raise TypeError(f"{name} is not a class with a method step(reply)")
        for file, name in settings["tools"]:
            self._add_tools(name, find(file, name))
        graders = [one.__name__ for one in self.classes if hasattr(one, "get_reward")]
        if graders[1:]:
            raise TypeError(f"{' and '.join(graders)} each have get_reward(), and an episode has one reward")
        self.has_reward = bool(graders)

    def _add_tools(self, name: str, found: Any) -> None:
        if inspect.isclass(found):
            self.classes.append(found)
            schemas = {
                own: schema_of(own, method, is_method=inspect.isfunction(inspect.getattr_static(found, own)))
                for own, method in inspect.getmembers(found, inspect.isroutine)
                if not (own.startswith("_") or own in _NO_TOOLS)
            }
            if not schemas:
                raise TypeError(f"{name} has no public method to be a tool")
        else:
            self.functions[name], schemas = found, {name: schema_of(name, found)}
        if twice := schemas.keys() & self.schemas.keys():
            raise TypeError(f"two tools are named {min(twice)}")
        self.schemas |= schemas


class Instance:
    """The env of one episode. Its public methods are the requests that a worker takes."""

    def __init__(self, code: Code, timeout: float, longest_text: int) -> None:
        self._code, self._seconds_left, self._longest_text = code, timeout, longest_text
        self._objects: list[Any] = []

    def reset(self, row: dict[str, Any]) -> Reply:
        texts = []
        for kind in self._code.classes:
            self._objects.append(made := self._run(kind, *self._code.arguments))
            if hasattr(made, "reset"):
                given = self._run(made.reset, **_taken_by(made.reset, row))
                if not isinstance(given, str | None):  # Gymnasium's second value may hold the solution.
                    return {"failure": "raised", "message": f"returned a {type(given).__name__} from reset, not text"}
                texts.append(self._text(given))
        return {"text": "\n\n".join(filter(None, texts))}

    def step(self, reply: str) -> Reply:
        given = self._run(self._objects[0].step, reply)
        if not (isinstance(given, tuple | list) and len(given) == 3):
            return {"failure": "not_a_number", "message": f"returned {given!r} from step, and not (text, reward, done)"}
        text, reward, done = given
        return {"text": self._text(text), "done": bool(done), **scored(0 if reward is None else reward)}

    def call(self, name: str, arguments: dict[str, Any]) -> Reply:
        """Call a tool. As in TRL, an exception is the tool's answer, and no fault of the env's."""
        schemas = self._code.schemas
        if name not in schemas:
            return {"fault": self._text(f"there is no tool {name}. The tools are {', '.join(schemas)}")}
        if fault := fault_in(arguments, schemas[name]):
            return {"fault": self._text(fault)}
        tool = self._code.functions.get(name) or next(getattr(one, name) for one in self._objects if hasattr(one, name))
        try:
            result = self._run(tool, **arguments)
        except Exception as problem:
            return {"fault": self._text(f"{type(problem).__name__}: {problem}")}
        return {"text": self._text(result)}

    def get_reward(self) -> Reply:
        return scored(self._run(next(one for one in self._objects if hasattr(one, "get_reward")).get_reward))

    def close(self) -> Reply:
        objects, self._objects = self._objects, []
        self._seconds_left = max(self._seconds_left, GRACE_SECONDS)
        with contextlib.ExitStack() as each:
            for one in filter(lambda one: hasattr(one, "close"), objects):
                each.callback(self._run, one.close)
        return {}

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._deadline():
            value = function(*args, **kwargs)
            return _loop().run_until_complete(value) if inspect.isawaitable(value) else value

    @contextlib.contextmanager
    def _deadline(self) -> Iterator[None]:
        """Count only the env's own time, so that a slow engine fails no episode."""
        started = time.monotonic()
        if self._seconds_left <= 0:
            raise OutOfTime
        # The alarm leaves `close` its turn. The watchdog ends a call that swallows the alarm, or holds the GIL.
        faulthandler.dump_traceback_later(self._seconds_left + GRACE_SECONDS, exit=True)
        signal.signal(signal.SIGALRM, _run_out_of_time)
        signal.setitimer(signal.ITIMER_REAL, self._seconds_left)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            faulthandler.cancel_dump_traceback_later()
            self._seconds_left -= time.monotonic() - started

    def _text(self, value: object) -> str:
        text = "" if value is None else value if isinstance(value, str) else _shown(value)
        return text[: self._longest_text].encode(errors="replace").decode()


def main() -> NoReturn:
    """Load the env that the arguments name, and fork a worker for each socket that arrives on standard input."""
    path, settings = sys.argv[1], json.loads(sys.argv[2])
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout, sys.dont_write_bytecode = sys.stderr, True
    sys.path.insert(0, os.path.dirname(path))
    _outlast_sigterm()
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    try:
        code = Code(path, settings)
    except BaseException as problem:
        _send(control, {**raised(problem), "lacks_module": isinstance(problem, ImportError)})
        _end_group()
    _send(control, {"tools": list(code.schemas.values()), "has_reward": code.has_reward})
    generators, new_instance = _generators(), partial(Instance, code, settings["timeout"], settings["longest_text"])
    _settle_pages()
    workers: set[int] = set()
    signal.signal(signal.SIGCHLD, lambda *_: _reap(workers))
    with contextlib.suppress(OSError):
        while given := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=given[0]) as own:
                signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})  # Until the worker has been noted.
                try:
                    workers.add(_fork(control, own, new_instance, generators))
                except OSError as problem:  # The episodes under way can still end.
                    print(f"rlrun: an episode got no process: {problem}. Lower env.max_episodes.", file=sys.stderr)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})
    deadline = time.monotonic() + GRACE_SECONDS
    while workers and time.monotonic() < deadline:  # They close their envs as they find the trainer gone.
        time.sleep(0.01)
    for worker in list(workers):
        _kill_group(worker)
    _end_group()


def _generators() -> list[Any]:
    """Find the random generators that loading the env has made. Each worker would draw the same numbers from them."""
    kinds = (random.Random, getattr(sys.modules.get("numpy.random"), "BitGenerator", random.Random))
    return [one for one in gc.get_objects() if issubclass(type(one), kinds)]


def _reseed(generators: list[Any]) -> None:
    for one in generators:
        if isinstance(one, random.Random):
            one.seed()
        else:
            one.state = type(one)().state
    for name in sys.modules.keys() & {"numpy.random", "torch.random"}:
        sys.modules[name].seed()


def _settle_pages() -> None:
    """Have workers copy fewer pages. Python rewrites code as it first runs, and a collection touches all objects."""
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        for _ in range(10):
            loop.run_until_complete(asyncio.sleep(0.001))
    gc.freeze()


def _fork(
    control: socket.socket, own: socket.socket, new_instance: Callable[[], Instance], generators: list[Any]
) -> int:
    if worker := os.fork():
        return worker
    try:
        os.setpgid(0, 0)
        control.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})
        _outlast_sigterm()
        _reseed(generators)
        _serve(own, new_instance)
    finally:
        _end_group()


def _serve(own: socket.socket, new_instance: Callable[[], Instance]) -> None:
    """Serve episodes until one fails, which may have left the process in any state."""
    instance = new_instance()
    try:
        for line in own.makefile("rb"):
            method, *arguments = json.loads(line)
            instance = new_instance() if method == "reset" else instance
            reply = _answer(getattr(instance, method), *arguments)
            if "failure" in reply:
                _answer(instance.close)
            _send(own, reply)
            if "failure" in reply:
                return
    finally:
        _answer(instance.close)


def _answer(method: Callable[..., Reply], *arguments: Any) -> Reply:
    try:
        return method(*arguments)
    except OutOfTime as late:
        return {"failure": "timed_out", "place": place_of(late)}
    except BaseException as problem:
        return raised(problem)


def _reap(workers: set[int]) -> None:
    """End whatever a worker that has died left running."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            workers.discard(ended[0])
            _kill_group(ended[0])


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _end_group() -> NoReturn:
    _kill_group(os.getpid())
    os._exit(1)


def _outlast_sigterm() -> None:
    """SLURM signals every process of a job that it preempts, while the trainer still has a step to finish."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # SIG_IGN would pass on to the env's own programs.


def _run_out_of_time(*_: object) -> NoReturn:
    raise OutOfTime


@cache
def _loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


def _load_beside(path: str, file: str, package: str) -> Any:
    """Load a further file of tools, as a part of its package if it is in one."""
    parts = [*filter(None, [package]), *file.removesuffix(".py").split(os.sep)]
    return importlib.import_module(".".join(parts)) if parts[1:] else load(path, "")


def _taken_by(reset: Callable[..., Any], row: dict[str, Any]) -> dict[str, Any]:
    """Return the columns that `reset` has parameters for. Their names are stored in lower case."""
    parameters = inspect.signature(reset).parameters
    spelt = {name.lower(): name for name in parameters if name not in row}
    given = {spelt.get(name, name): value for name, value in row.items() if name != "self"}
    takes_all = any(one.kind == one.VAR_KEYWORD for one in parameters.values())
    return {name: value for name, value in given.items() if takes_all or name in parameters}


def _shown(value: object) -> str:
    with contextlib.suppress(TypeError, ValueError):
        return json.dumps(value, ensure_ascii=False)
    return str(value)


def _send(own: socket.socket, reply: Reply) -> None:
    own.sendall(json.dumps(reply).encode() + b"\n")
