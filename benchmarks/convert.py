"""Planning and freezing a run on a large data file: CPU seconds and peak memory, by format and number of rows.

python benchmarks/convert.py [FORMAT ...]     # jsonl, json, csv, parquet
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

SIZES = (100_000, 1_000_000)
FREEZE = """
import sys
from rlrun.plan.planner import Request, plan_one
from rlrun.store.freeze import freeze
job = plan_one(Request(overrides=["env=custom", f"env.train_data={sys.argv[1]}", "env.reward=exact_match"])).job
freeze(job, fresh=False)
assert job.facts.train_problems + job.facts.eval_problems == int(sys.argv[2])
"""


def rows(size):
    for number in range(size):
        question = (
            f"A farm has {number} hens, and each of them lays {number % 7} eggs a week. The farmer keeps none, and "
            "sells them all at the market in town on Saturdays. How many eggs does the farmer sell in one week?"
        )
        yield {"prompt": question, "answer": number * (number % 7), "level": number % 5}


def write(path, size):
    if path.suffix == ".parquet":
        import pyarrow
        from pyarrow import parquet

        with parquet.ParquetWriter(path, pyarrow.Table.from_pylist(list(rows(1))).schema) as writer:
            remaining = rows(size)
            while batch := list(islice(remaining, 20_000)):
                writer.write_table(pyarrow.Table.from_pylist(batch))
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["prompt", "answer", "level"])
            writer.writeheader()
            writer.writerows(rows(size))
        elif path.suffix == ".json":
            file.writelines(("," if number else "[") + json.dumps(row) for number, row in enumerate(rows(size)))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows(size))


def main():
    print("format   rows       file MiB  CPU s  us a row  peak MiB")
    for kind in sys.argv[1:] or ("jsonl", "json", "csv", "parquet"):
        for size in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"problems.{kind}")
                write(path, size)
                child = subprocess.Popen([sys.executable, "-c", FREEZE, path.name, str(size)], cwd=folder)
                _, status, usage = os.wait4(child.pid, 0)
                assert status == 0
                seconds, megabytes = usage.ru_utime + usage.ru_stime, path.stat().st_size / 2**20
                figures = (
                    f"{megabytes:8.0f}  {seconds:5.1f}  {seconds / size * 1e6:8.0f}  {usage.ru_maxrss / 1024:8.0f}"
                )
                print(f"{kind:8} {size:<9,}  {figures}", flush=True)


if __name__ == "__main__":
    main()
