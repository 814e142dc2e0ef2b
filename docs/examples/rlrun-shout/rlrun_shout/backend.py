"""The least that a backend is."""

import sys

from rlrun.backends.base import Backend, Command
from rlrun.backends.mapping import Setting, as_flags, native_settings, renamed, taken_native_keys
from rlrun.backends.support import VOCABULARY, exact, unsupported
from rlrun.runtime.state import SaveMarker

RENAMES = {
    "samples": "algorithm.group_size",
    "prompts": "algorithm.prompts_per_step",
    "updates": "algorithm.minibatches",
    "new-tokens": "rollout.max_response_tokens",
    "rate": "optim.lr",
    "beta2": "optim.adam_beta2",
}


def settings(run, facts):
    return [*renamed(run, RENAMES), Setting("rollouts", facts.steps, ("run.steps",))]


class Shout(Backend):
    title = "Shout"
    support = {
        None: dict.fromkeys(VOCABULARY, unsupported()) | dict.fromkeys([*RENAMES.values(), "run.steps"], exact("read"))
    }

    def needs(self, run):
        return []

    def check(self, run, facts):
        return taken_native_keys(run, settings(run, facts), rivals={})

    def translate(self, run, facts, run_dir):
        return Command(
            runner=[sys.executable, "-m"],
            entrypoint="rlrun_shout.trainer",
            arguments=as_flags([*settings(run, facts), *native_settings(run)]),
            variables=run.variables,
            directory=str(run_dir),
            marker=SaveMarker("saved_step"),
        )


BACKEND = Shout()
