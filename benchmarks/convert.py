"""Planning and freezing a run on 100 shards, and planning it again: CPU seconds and peak memory, by format and rows.

python benchmarks/convert.py [FORMAT ...]     # jsonl, json, csv, parquet
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from rlrun.envs import remembered

SIZES = (100_000, 1_000_000)
SHARDS = 100
PLAN = """
import sys
from rlrun.plan.planner import Request, plan_one
from rlrun.store.freeze import freeze
job = plan_one(Request(overrides=["env=custom", "env.train_data=./shards", "env.reward=exact_match"])).job
if "freeze" in sys.argv:
    freeze(job, fresh=False)
assert job.facts.train_problems + job.facts.eval_problems == int(sys.argv[1])
"""


def rows(size):
    for number in range(size):
        question = (
            f"A farm has {number} hens, and each of them lays {number % 7} eggs a week. The farmer keeps none, and "
            "sells them all at the market in town on Saturdays. How many eggs does the farmer sell in one week?"
        )
        yield {"prompt": question, "answer": number * (number % 7), "level": number % 5}


def write(path, own):
    if path.suffix == ".parquet":
        import pyarrow
        from pyarrow import parquet

        parquet.write_table(pyarrow.Table.from_pylist(own), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["prompt", "answer", "level"])
            writer.writeheader()
            writer.writerows(own)
        elif path.suffix == ".json":
            file.writelines(("," if number else "[") + json.dumps(row) for number, row in enumerate(own))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in own)


def measure(folder, *arguments):
    """CPU seconds and peak MiB of a process of its own, with an empty cache at first."""
    variables = os.environ | {"XDG_CACHE_HOME": f"{folder}/cache"}
    child = subprocess.Popen([sys.executable, "-c", PLAN, *map(str, arguments)], cwd=folder, env=variables)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    print("format   rows       CPU s  us a row  peak MiB  second plan, CPU s")
    for kind in sys.argv[1:] or ("jsonl", "json", "csv", "parquet"):
        for size in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "shards").mkdir()
                remaining = rows(size)
                for number in range(SHARDS):
                    write(Path(folder, "shards", f"{number}.{kind}"), list(islice(remaining, size // SHARDS)))
                time.sleep(remembered.SETTLED_SECONDS)
                (seconds, peak), (again, _) = measure(folder, size, "freeze"), measure(folder, size)
                figures = f"{seconds:5.1f}  {seconds / size * 1e6:8.0f}  {peak:8.0f}  {again:6.1f}"
                print(f"{kind:8} {size:<9,}  {figures}", flush=True)


if __name__ == "__main__":
    main()
