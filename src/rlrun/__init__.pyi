from rlrun.api import dry_run, load_runs, load_steps, train
from rlrun.findings import RlrunError

__version__: str
__all__ = ["RlrunError", "dry_run", "load_runs", "load_steps", "train"]
