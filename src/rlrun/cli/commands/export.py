"""Write a run's checkpoint as a Hugging Face model folder.

rlrun export 4881d6be235b models/mine        the newest checkpoint
rlrun export 4881d6be235b@200 models/mine    that of step 200
rlrun export 4881d6be235b@best models/mine   that with the best held-out reward"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rlrun.cli import output
from rlrun.cli.arguments import Options, Parser
from rlrun.config.overrides import format_value
from rlrun.findings import RlrunError, error, needs
from rlrun.plan.planner import plan_one
from rlrun.store.checkpoints import Source, split_reference
from rlrun.store.export import ConversionError, export
from rlrun.store.select import select_run

_INSTALL = ("python", "checkout", "container", "container_runtime", "mounts")
_INSTALL_KEYS = ", ".join(f"backend.{name}" for name in _INSTALL)
_BASE = "model.path="


def parser() -> Parser:
    parser = Parser("rlrun export", __doc__)
    summary = "a run's name, folder or the start of its id; @STEP or @best may follow"
    parser.add_argument("run", metavar="RUN", help=summary)
    parser.add_argument("target", metavar="DIR", help="a new or an empty folder")
    summary = f"model.path, for a base that has moved; or another install to convert with: {_INSTALL_KEYS}"
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=summary)
    parser.add_switch("--adapters", summary="of a LoRA run, write only the adapters, unmerged")
    parser.add_root()
    parser.add_config_dir()
    parser.add_json()
    return parser


def run(options: Options) -> int:
    reference, step = split_reference(options.run)
    source = _with_base(Source.of(select_run(reference, options.run_root), step), options)
    source = _with_install(source, options)
    target = Path(os.path.abspath(os.path.expanduser(options.target)))
    shown = output.short_path(target)  # The export may replace the working folder.
    try:
        export(source, target, merge_lora=not options.adapters)
    except ConversionError as problem:
        if options.json:
            output.print_runs_json([], problem.findings)
        output.print_findings(problem.findings, sys.stderr)
        return output.FAILED
    name, saved = source.run_dir.name, source.record.marker.saved_step(source.run_dir)
    if step is None and saved > source.checkpoint.step:
        print(f"The checkpoint of step {saved} is damaged or gone, so this is the one before.", file=sys.stderr)
    step = source.checkpoint.step
    if options.json:
        entry = {"id": name, "dir": str(source.run_dir), "step": step, "exported": str(target)}
        output.print_runs_json([entry], [])
    else:
        written = f"the adapters of step {step}" if options.adapters else f"step {step}"
        print(output.printable(f"Wrote {written} of {name} to {shown}"))
    return 0


def _with_base(source: Source, options: Options) -> Source:
    """Apply a `model.path=` override to the source, and remove it from `options.overrides`."""
    given = [one.removeprefix(_BASE) for one in options.overrides if one.startswith(_BASE)]
    options.overrides = [one for one in options.overrides if not one.startswith(_BASE)]
    if not given:
        return source
    return replace(source, run=source.run.with_values({"model.path": os.path.abspath(os.path.expanduser(given[-1]))}))


def _with_install(source: Source, options: Options) -> Source:
    """Choose the install to convert with: the run's own with the overrides, or this site's if that one is gone."""
    typed = [override.partition("=")[0].removeprefix("backend.") for override in options.overrides]
    for override, name in zip(options.overrides, typed, strict=True):
        if name not in _INSTALL or not override.startswith(f"backend.{name}="):
            message = f"rlrun export takes one run and one folder, and of keys only model.path, {_INSTALL_KEYS}."
            raise RlrunError(error("usage", message))
    if not typed and source.has_its_interpreter():
        return source
    recorded = source.run.backend
    choice = [f"backend={recorded.name}", f"backend.version={format_value(recorded.version)}", *options.overrides]
    here = plan_one(options.request(overrides=choice)).job.run.backend

    def with_values(names: Sequence[str]) -> Source:
        return replace(source, run=source.run.with_values({f"backend.{name}": getattr(here, name) for name in names}))

    for candidate in (with_values(typed), with_values(_INSTALL)):
        if candidate.has_its_interpreter() and (candidate.run.backend.python or not recorded.python):
            return candidate
    wanted = with_values(typed).run.backend
    install = " and ".join(filter(None, [wanted.container or wanted.python, wanted.checkout]))
    advice = f"Set backends.{recorded.name}.python in the site file, or add backend.python=PATH."
    message = f"The converter needs {install}, which this machine lacks. {advice}"
    raise RlrunError(needs("missing-path", message, "backend.python"))
