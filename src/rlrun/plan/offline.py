"""On a site that is marked offline, what a launch would have downloaded must be there already."""

from __future__ import annotations

import shlex

from rlrun.config.schema import Run
from rlrun.envs import hub_data
from rlrun.findings import Finding, needs
from rlrun.probe import hub
from rlrun.probe.needs import HubDataset


def missing_dataset(need: HubDataset) -> Finding:
    place = (need.cache or hub.Cache.of()).datasets
    problem = f"{need.key} loads the data set {need.name}, which is not in the download cache, and the site is offline."
    return needs("missing-data", f"{problem} Where there is a network, fill {place} with: {need.by_hand()}", need.key)


def without_downloads(found: Finding, run: Run) -> Finding:
    """Turn the note of a download into a need, for a site that is offline."""
    if found.code != "will-download":
        return found
    (key,) = found.keys
    name = run.value(key)
    problem = f"{key} is {name}, which is not in the download cache, and the site is offline."
    if key.startswith("env."):
        name = hub_data.with_split(name, key)
        command, place = shlex.join(["rlrun", "fetch", name]), hub_data.cached_file(name)
        return needs("missing-data", f"{problem} Where there is a network, fill {place} with: {command}", key)
    only_tokenizer = ["--exclude", "*.safetensors"] if key == "model.tokenizer" else []
    command = shlex.join(["hf", "download", name, *only_tokenizer])
    place = hub.Cache.of(run.backend.variables).models
    return needs("missing-model", f"{problem} Where there is a network, fill {place} with: {command}", key)
