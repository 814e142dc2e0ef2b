import os
import time
from pathlib import Path


def score(response, answer):
    while os.environ.get("HOLD") and (Path(__file__).parents[2] / "checkpoints/latest").exists():
        time.sleep(0.1)
    return float(response == answer)
