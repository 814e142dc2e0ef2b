"""What `planning.py` measures rlrun against: plain Hydra, on rlrun's own config files.

python benchmarks/hydra_peer.py compose CONF POINT ...     # a point is its overrides, with spaces between them
python benchmarks/hydra_peer.py submit CONF OVERRIDE ...   # a sweep, through hydra-submitit-launcher
"""

import os
import sys

import hydra


def compose(conf, points):
    with hydra.initialize_config_dir(conf, version_base="1.3"):
        for point in points:
            hydra.compose("config", point.split())


def submit(conf, overrides):
    import submitit

    # The launcher has no way to submit and return, so it is ended when it first waits for a result.
    submitit.Job.results = lambda job: os._exit(0)
    sys.argv[1:] = ["--multirun", "hydra/launcher=submitit_slurm", *overrides]
    hydra.main(conf, "config", version_base="1.3")(task)()


def task(config):
    print(config)


if __name__ == "__main__":
    action, folder, *arguments = sys.argv[1:]
    {"compose": compose, "submit": submit}[action](folder, arguments)
