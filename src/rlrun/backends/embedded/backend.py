"""Plans a run of the embedded trainer, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from rlrun.backends.base import Argument, Backend, Command, Facts
from rlrun.backends.embedded import checks, support
from rlrun.backends.embedded.memory import usage
from rlrun.backends.embedded.options import CHECKPOINTS, LAYOUT, MARKER, SCRATCH_MODEL
from rlrun.backends.mapping import interpreter_need, weights_need
from rlrun.backends.weights import Converter, Export
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.findings import Finding
from rlrun.probe import extras
from rlrun.probe.needs import Need, Pretrained
from rlrun.runtime.checkpoints import CheckpointLayout


class Embedded(Backend):
    """The torch trainer in `rlrun.embedded`."""

    title = "the embedded trainer"
    has_temperature_for_each_set = True
    writes_metrics = True
    layout = LAYOUT
    support = {None: support.CELLS}
    memory = staticmethod(usage)

    def needs(self, run: Run) -> Iterator[Need]:
        if run.backend.python is None:
            yield extras.EMBEDDED
        else:
            yield interpreter_need(run, "an interpreter that has rlrun and torch")
        model = run.model
        if not model.from_scratch:
            yield weights_need(run)
        if model.tokenizer is not None:
            yield Pretrained("model.tokenizer", model.tokenizer, weights=False, tokenizer=True)

    def check(self, run: Run, facts: Facts) -> Iterator[Finding]:
        yield from checks.check(run, facts)
        yield from support.differences(run)

    def translate(self, run: Run, facts: Facts, run_dir: Path) -> Command:
        return Command(
            runner=[run.backend.python or sys.executable, "-m"],
            entrypoint=run.backend.entrypoint or "rlrun.embedded",
            arguments=[Argument((str(run_dir),), ("run.root",))],
            variables=run.variables,
            directory=str(run_dir),
            marker=MARKER,
            saves_on_sigterm=run.backend.entrypoint is None,
            logs_samples=True,
        )

    def checkpoint_layout(self, run: Run) -> CheckpointLayout | None:
        return None if run.backend.entrypoint else CHECKPOINTS

    def converter(self, run: Run, export: Export) -> Converter:
        args = [str(export.checkpoint), str(export.target)]
        if run.model.lora.rank:
            args.append(f"--base={run.model.path or export.run_dir / SCRATCH_MODEL}")
            if export.merge_lora:
                args.append("--merge")
        return Converter([run.backend.python or sys.executable, "-m"], "rlrun.embedded.export", args, run.variables)

    def why_not_evaluate(self, run: Run) -> None:
        return None

    def why_not_episodes(self, run: Run) -> None:
        return None

    def leaves_maths_alone(self, native_key: str) -> bool:
        return True

    def deciding_native(self, run: Run) -> Mapping[str, NativeValue]:
        # The others change only speed and memory, so a run that ran out of memory can resume with new ones.
        precision = run.native_args.get("precision", "auto")
        return {} if precision == "auto" else {"precision": precision}


BACKEND = Embedded()
