"""What some runs have shown.

results = load(["grpo_grid"], lambda: Path("outputs"))
results.run_rows()     # one dict a run
results.step_rows()    # one dict a step
results.findings       # the folders that could not be read
"""

from rlrun.report.results import Results, load

__all__ = ["Results", "load"]
