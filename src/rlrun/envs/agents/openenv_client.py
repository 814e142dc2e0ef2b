"""An OpenEnv server as an interaction. It uses the WebSocket, as the HTTP routes forget the state between calls."""

from __future__ import annotations

import contextlib
import json
import re
import time
import urllib.request
from typing import Any

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

Json = dict[str, Any]

_FULL = "CAPACITY_REACHED"
_REFUSED = ("VALIDATION_ERROR", "INVALID_JSON")
_NOT_SHOWN = ("metadata", "reward", "done")


class ServerError(Exception):
    """An error that the server reports."""

    def __init__(self, data: Json) -> None:
        details = (f"{'.'.join(map(str, one.get('loc', ())))}: {one.get('msg')}" for one in data.get("errors", ()))
        super().__init__("; ".join(details) or data.get("message"))
        self.data = data


class Session:
    """One connection, for which the server has made an instance of its env."""

    def __init__(self, url: str) -> None:
        # The episode's deadline bounds every wait. A busy server may be late for a ping.
        self._socket = connect(f"ws{url.removeprefix('http')}/ws", open_timeout=None, ping_interval=None, max_size=None)

    def ask(self, kind: str, data: Json | None = None) -> Json:
        with contextlib.suppress(ConnectionClosed):  # A full server says so, and hangs up.
            self._socket.send(json.dumps({"type": kind} | ({} if data is None else {"data": data})))
        answer = json.loads(self._socket.recv())
        if answer["type"] == "error":
            raise ServerError(answer["data"])
        return dict(answer["data"])

    def close(self) -> None:
        """Wait until the server hangs up, when the session's place is free again."""
        with self._socket, contextlib.suppress(ConnectionClosed):
            self._socket.send(json.dumps({"type": "close"}))
            self._socket.recv()


class OpenEnv:
    """Shows the model each observation as JSON, and takes the action from its reply."""

    def __init__(self, url: str) -> None:
        self._url = _base(url)
        self._session: Session | None = None
        with urllib.request.urlopen(f"{self._url}/schema") as page:
            self._action: Json = json.load(page)["action"]
        self._action["properties"].pop("metadata", None)
        required = self._action.get("required", ())
        self._takes_calls = "tool_name" in required
        self._field = required[0] if len(required) == 1 and not self._takes_calls else None
        """The one field that an action needs, whose value may be the whole reply."""

    def reset(self, **row: Any) -> str:
        if isinstance(row.get("seed"), str):  # A table's cells are text.
            row["seed"] = int(row["seed"])
        first = self._open(row)
        return "\n\n".join(filter(None, [self._instructions(), _shown(first["observation"])]))

    def step(self, reply: str) -> tuple[str, Json, bool]:
        assert self._session is not None
        try:
            result = self._session.ask("step", self._action_in(reply))
        except ServerError as refusal:
            if refusal.data.get("code") not in _REFUSED:
                raise
            return f"Error: {refusal}", {"score": 0, "invalid_actions": 1}, False
        return _shown(result["observation"]), {"score": result["reward"] or 0, "invalid_actions": 0}, result["done"]

    def close(self) -> None:
        if self._session:
            self._session.close()

    def _open(self, row: Json) -> Json:
        while True:
            self._session = Session(self._url)
            try:
                return self._session.ask("reset", row)
            except ServerError as refusal:
                if refusal.data.get("code") != _FULL:
                    raise
            self._session.close()
            time.sleep(0.2)

    def _instructions(self) -> str:
        assert self._session is not None
        if self._takes_calls:
            tools = self._session.ask("step", {"type": "list_tools"})["observation"]["tools"]
            return f'Reply with {{"tool_name": NAME, "arguments": {{...}}}} in JSON. The tools are: {_json(tools)}'
        if self._field:
            return f"Reply with only the {self._field}: {_json(self._action['properties'][self._field])}"
        return f"Reply with an action in JSON, by this schema: {_json(self._action)}"

    def _action_in(self, reply: str) -> Json:
        """Take the first object in the reply, or else the reply as the value of the one field."""
        kind = {"type": "call_tool"} if self._takes_calls else {}
        for opening in re.finditer(r"\{", reply):
            with contextlib.suppress(ValueError, RecursionError):
                found = json.JSONDecoder().raw_decode(reply, opening.start())[0]
                if self._field is None or self._field in found:
                    return {**found, **kind}
        if self._field is None:
            raise ServerError({"code": "INVALID_JSON", "message": "the reply has no JSON object"})
        return {self._field: reply.strip()}


class Capacity:
    """No game: `reset` gives the server's limit on sessions, if that is less than `wanted`. No route tells it."""

    def __init__(self, url: str) -> None:
        self._url, self._sessions = _base(url), list[Session]()

    def reset(self, wanted: int) -> str | None:
        for _ in range(wanted):
            self._sessions.append(Session(self._url))
            try:
                self._sessions[-1].ask("state")
            except ServerError as refusal:
                if refusal.data.get("code") == _FULL:
                    limit = int(refusal.data["max_sessions"])
                    return str(limit) if limit < wanted else None
        return None

    def step(self, reply: str) -> tuple[str, float, bool]:
        return "", 0, True

    def close(self) -> None:
        for session in self._sessions:
            session.close()


def _base(url: str) -> str:
    return re.sub(r"^ws", "http", url).rstrip("/").removesuffix("/ws")


def _shown(observation: Json) -> str:
    fields = {name: value for name, value in observation.items() if name not in _NOT_SHOWN and value is not None}
    texts = [value for value in fields.values() if isinstance(value, str)]
    return "".join(texts) if len(texts) == len(fields) <= 1 else _json(fields)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
