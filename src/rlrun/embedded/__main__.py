import logging
import os
import sys
from pathlib import Path

from rlrun.findings import RlrunError
from rlrun.runtime.reward import RewardFailingError
from rlrun.runtime.reward_pool import RewardNotLoadedError
from rlrun.runtime.tool_calls import NoToolsError
from rlrun.store.folder import RunFolder

SPINS = 5_000
"""How long an idle thread waits awake: about 0.2 ms, which bridges most gaps between operations. OpenMP's own
300,000 outlast a time slice, so that runs which share cores spend their time waiting for each other's threads."""


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("usage: python -m rlrun.embedded RUN_DIR")
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))
    from rlrun.embedded.trainer import Trainer  # OpenMP reads its variables as torch is loaded.

    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("rlrun").setLevel(logging.INFO)
    try:
        Trainer(RunFolder(Path(sys.argv[1]).absolute())).train()
    except (RlrunError, RewardNotLoadedError, RewardFailingError, NoToolsError) as problem:
        sys.exit(str(problem))


main()
