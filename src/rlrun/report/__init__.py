"""Loading the results of runs, and comparing them.

results = load(["grpo_grid"], lambda: Path("outputs"))
results.run_rows()     # one dict a run
results.step_rows()    # one dict a step
results.findings       # the folders that could not be read
analyse(results)       # a Report: the ranking, the verdict and each axis's effect
"""

from rlrun.report.analysis import Report, analyse
from rlrun.report.results import Results, load

__all__ = ["Report", "Results", "analyse", "load"]
