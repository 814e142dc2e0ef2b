"""Runs a frozen run's command on a CPU, with skyrl_gpus.py for the GPUs. The oracle calls it, to save on imports.

Ray is not started. The entry point's task is pickled as Ray pickles it, and runs in a process that was forked before
the command began, and so has nothing of rlrun's but what the task brings.
"""

import functools
import importlib
import os
import runpy
import sys
import traceback
from unittest import mock

import skyrl_gpus


@functools.cache
def _prepare(is_skyrl_train):
    (skyrl_gpus.install_legacy if is_skyrl_train else skyrl_gpus.install_current)()
    package = "skyrl_train" if is_skyrl_train else "skyrl.train"
    for name in ("entrypoints.main_base", "generators.skyrl_gym_generator"):
        importlib.import_module(f"{package}.{name}")
    del sys.modules[f"{package}.entrypoints.main_base"]  # The command runs it anew.


def run(is_skyrl_train, argv, variables, directory, log, cache):
    """The command's exit status."""
    _prepare(is_skyrl_train)
    return wait(fork(functools.partial(_drive, is_skyrl_train, argv, variables, directory, log, cache)))


def fork(work):
    if pid := os.fork():
        return pid
    status = 1
    try:
        work()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def wait(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _drive(is_skyrl_train, argv, variables, directory, log, cache):
    import datasets
    import ray
    from ray.remote_function import RemoteFunction

    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    os.chdir(directory)
    datasets.config.HF_DATASETS_CACHE, datasets.config.HF_HUB_OFFLINE = cache, True
    # SkyRL hands its own variables on to Ray's workers.
    os.environ.update({name: value for name, value in variables.items() if name.startswith("SKYRL_")})
    package = "skyrl_train" if is_skyrl_train else "skyrl.train"
    utils = importlib.import_module(f"{package}.utils.utils")
    utils.initialize_ray = sys.modules[f"{package}.utils"].initialize_ray = lambda _: None
    utils.get_ray_pg_ready_with_timeout = sys.modules["ray.util.placement_group"].placement_group = _nothing
    ray.get, ray.init = lambda result: result, mock.Mock(side_effect=AssertionError("Ray must not start here"))
    ray.nodes = list
    reading, writing = os.pipe()

    def work():
        os.close(writing)
        with open(reading, "rb") as pipe:
            pickled = pipe.read()
        if pickled:
            task, args = ray.cloudpickle.loads(pickled)
            task(*args)

    def submit(remote, args, **_):
        with open(writing, "wb") as pipe:
            pipe.write(ray.cloudpickle.dumps((remote._function, args)))
        assert wait(worker) == 0, "the task failed"

    worker = fork(work)
    RemoteFunction._remote = submit
    os.environ.update(variables)
    sys.argv = argv[1:]
    sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
    runpy.run_path(sys.argv[0], run_name="__main__")


def _nothing(*_, **__):
    return None
