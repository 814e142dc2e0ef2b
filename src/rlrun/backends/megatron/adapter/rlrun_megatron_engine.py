"""Hooks on Megatron's inference engine: where it listens, what it is asked, and what a SIGTERM does to it."""

from __future__ import annotations

import atexit
import contextvars
import json
import multiprocessing
import os
import signal
import socket
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

from rlrun_megatron_hooks import LOOP, Hook, around, wrap

ADDRESS = "RLRUN_NODE_ADDRESS"
"""Where the run's other nodes reach this one: see rlrun_torchrun.py."""
RESPONSE_LIMIT: contextvars.ContextVar[int | None] = contextvars.ContextVar("response_limit", default=None)
"""The token limit of the request that this task is making."""

_LOOPBACK = "127.0.0.1"
_INFERENCE = "megatron.core.inference"
_http_sockets: list[socket.socket] = []


@around(f"{LOOP}:MegatronLocal.launch")
def _launch(launch: Hook, *args: Any, **kwargs: Any) -> Any:
    """Serve on a free loopback port. Megatron's is 8294 on every interface, and two runs would silently share it."""
    own = socket.socket()
    own.bind((_LOOPBACK, 0))  # Only the first rank's agents call the server, which has no password.
    _http_sockets.append(own)
    return launch(*args, **kwargs | {"host": _LOOPBACK, "port": own.getsockname()[1]})


@around(f"{_INFERENCE}.text_generation_server.dynamic_text_gen_server:start_text_gen_server")
def _serve(start: Hook, *args: Any, **kwargs: Any) -> Any:
    return start(*args, **kwargs | {"hostname": _LOOPBACK, "sock": _http_sockets.pop()})


@around(f"{_INFERENCE}.engines.dynamic_engine:DynamicInferenceEngine.start_listening_to_data_parallel_coordinator")
def _coordinate(listen: Hook, *args: Any, **kwargs: Any) -> Any:
    """Listen on the node's address. The default is the host name, or from 0.21.0 loopback, where other nodes hang."""
    from megatron.training import get_args

    address = getattr(get_args(), "coordinator_host", None) or os.environ.get(ADDRESS) or socket.gethostname()
    return listen(*args, **kwargs | {"hostname": address, "inference_coordinator_port": None})


@around("megatron.rl.inference.megatron:AsyncOpenAI")
def _limit_responses(connect: Hook, *args: Any, **kwargs: Any) -> Any:
    """Send the response limit and `request_fields` each time. The server takes them, but Megatron sends none."""

    def with_limit(create: Hook, **request: Any) -> Any:
        limit = RESPONSE_LIMIT.get()
        request["extra_body"] = request.get("extra_body", {}) | sampling_fields(request.get("top_p"))
        return create(**request | ({"max_tokens": limit} if limit else {}))

    client = connect(*args, **kwargs)
    wrap(client.chat.completions, "create", with_limit)
    return client


def request_fields() -> dict[str, Any]:
    """Return the run's `top_k` and `chat_template_kwargs`, where it has them."""
    return json.loads(os.environ.get("RLRUN_MEGATRON_REQUEST", "{}"))


def sampling_fields(top_p: float | None) -> dict[str, Any]:
    """Return `request_fields` for one request. The engine takes top-k or top-p, which then stands for greedy."""
    return {name: value for name, value in request_fields().items() if not (top_p and name == "top_k")}


def outlast_sigterm() -> None:
    """Block SIGTERM in the engine's processes: SLURM signals all, but a rank needs them to end its step and save."""

    def start_deaf(start: Hook, process: BaseProcess) -> None:
        resource_tracker.ensure_running()  # Its own start unblocks the signal.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    wrap(BaseProcess, "start", start_deaf)
    wrap(BaseProcess, "terminate", lambda _, process: process.kill())


@atexit.register
def _leave_none_behind() -> None:
    """Kill the child processes. After an error, Python would wait for the coordinator, which waits for requests."""
    for process in multiprocessing.active_children():
        process.kill()
