"""A real OpenEnv server, on the loopback socket whose descriptor is given: `openenv_server.py FD SESSIONS`."""

import socket
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Add(Action):
    amount: int


class Total(Observation):
    total: int
    goal: int


class Counter(Environment):
    """Reach the seed's last digit, plus one, by adding."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=0, **_):
        self.total, self.goal = 0, seed % 10 + 1
        return Total(total=self.total, goal=self.goal)

    def step(self, action, **_):
        if action.amount == 13:
            raise RuntimeError("unlucky")
        self.total += action.amount
        is_over = self.total >= self.goal
        return Total(total=self.total, goal=self.goal, done=is_over, reward=float(self.total == self.goal) or None)

    @property
    def state(self):
        return State()


app = create_fastapi_app(Counter, Add, Total, max_concurrent_envs=int(sys.argv[2]))
uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([socket.socket(fileno=int(sys.argv[1]))])
