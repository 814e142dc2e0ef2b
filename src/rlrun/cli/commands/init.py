"""Write a commented site file: $RLRUN_SITE, else rlrun/site.yaml in your config folder. It never overwrites."""

from __future__ import annotations

from rlrun.cli.arguments import Options, Parser
from rlrun.config.site import write_template


def parser() -> Parser:
    return Parser("rlrun init", __doc__)


def run(options: Options) -> int:
    print(f"Wrote {write_template()}\nUncomment what this site needs; `train ... --dry-run` lists what is missing.")
    return 0
