import logging
import sys
from pathlib import Path

from rlrun.embedded.trainer import Trainer
from rlrun.findings import RlrunError
from rlrun.runtime.reward_pool import RewardNotLoadedError
from rlrun.store.folder import RunFolder


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("usage: python -m rlrun.embedded RUN_DIR")
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("rlrun").setLevel(logging.INFO)
    try:
        Trainer(RunFolder(Path(sys.argv[1]).absolute())).train()
    except (RlrunError, RewardNotLoadedError) as problem:
        sys.exit(str(problem))


main()
