"""Download data sets from the hub into rlrun's cache, for a site that is offline."""

from __future__ import annotations

from rlrun.cli.arguments import Options, Parser
from rlrun.envs import hub_data
from rlrun.findings import RlrunError
from rlrun.probe.needs import Extra


def parser() -> Parser:
    parser = Parser("rlrun fetch", __doc__)
    parser.add_argument("names", nargs="+", metavar="NAME", help="OWNER/NAME[:CONFIG][:SPLIT]")
    return parser


def run(options: Options) -> int:
    names = [hub_data.with_split(name, "env.train_data") for name in options.names]
    if missing := Extra("data", ("datasets",)).check(use_network=True):
        raise RlrunError(missing)
    for name in names:
        # Its rows are in the ids of runs, so a copy that is here is never replaced.
        if not hub_data.cached_file(name).exists():
            hub_data.download(name)
        print(hub_data.cached_file(name))
    return 0
