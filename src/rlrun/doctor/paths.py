"""The models, data files and other paths that the site file lists."""

from __future__ import annotations

import os
from collections.abc import Iterator

from rlrun.config.schema import Run
from rlrun.doctor.checkup import Check, Checkup, override
from rlrun.findings import RlrunError
from rlrun.plan.checks import site
from rlrun.probe.needs import Need, Pretrained, SitePath


def checks(checkup: Checkup) -> Iterator[Check]:
    content = checkup.site.content
    for name, paths in content.models.items():
        keys = [f"model.{key}" for key in paths.model_dump(exclude_none=True)]
        yield from _entry(checkup, f"models.{name}", keys, override("model.name", name))
    for backend, installs in content.backends.items():
        for env, files in installs.data.items():
            keys = [f"env.{key}" for key in files.model_dump(exclude_none=True)]
            choices = (f"backend={backend}", "env=native", override("env.name", env))
            yield from _entry(checkup, f"backends.{backend}.data.{env}", keys, *choices)
    for name, value in content.values.items():
        if value.startswith(("/", "~")) and "${" not in value:
            need = SitePath(f"site.{name}", os.path.expanduser(value), "a value for presets", f"values.{name}")
            yield Check(f"values.{name}", value, list(filter(None, [need.check(use_network=False)])))


def _entry(checkup: Checkup, heading: str, keys: list[str], *overrides: str) -> Iterator[Check]:
    if not keys:
        return
    try:
        run = checkup.compose(*overrides)
    except RlrunError as problem:
        yield Check(heading, "cannot be read", problem.findings)
        return
    found = list(filter(None, (_need(run, key, heading).check(use_network=False) for key in keys)))
    if checkup.site.content.offline:
        found = [site.without_downloads(finding, run) for finding in found]
    yield Check(heading, ", ".join(str(run.value(key)) for key in keys), found)


def _need(run: Run, key: str, heading: str) -> Need:
    value = run.value(key)
    if key == "model.path":
        return Pretrained(key, value, weights=True, tokenizer=run.model.tokenizer is None)
    if key == "model.tokenizer" and not os.path.isabs(value):
        return Pretrained(key, value, weights=False, tokenizer=True)
    return SitePath(key, value, f"under {heading}", f"{heading}.{key.partition('.')[2]}")
