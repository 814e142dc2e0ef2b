"""`submission.json`: the one cluster job that may train a run.

It is written before the job is submitted, and the job carries the same ticket. So a job whose submitter was killed
can be found again, and one that was superseded stands down.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from rlrun.runtime.files import write_atomically

SUBMISSION_FILE = "submission.json"


@dataclass(frozen=True)
class Submission:
    """The cluster job that a run was handed to."""

    launcher: str
    ticket: str
    cluster: str
    """SLURM's name for the cluster, or the address of Ray's."""
    user: str
    task: int | None = None
    """Its index in a SLURM array."""
    job_id: str | None = None
    """Known once the scheduler has answered."""
    token_file: str | None = None


def read_submission(run_dir: Path) -> Submission | None:
    try:
        saved = json.loads((run_dir / SUBMISSION_FILE).read_bytes())
        return Submission(**{name: saved[name] for name in Submission.__dataclass_fields__ if name in saved})
    except (OSError, ValueError, TypeError):
        return None


def write_submission(run_dir: Path, submission: Submission | None) -> None:
    if submission is None:
        (run_dir / SUBMISSION_FILE).unlink(missing_ok=True)
    else:
        write_atomically(run_dir / SUBMISSION_FILE, json.dumps(asdict(submission)) + "\n")
