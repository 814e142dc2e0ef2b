"""`run.sh`: launchers start it, and so can a person."""

from __future__ import annotations

import shlex
import sys

from rlrun.runtime.secrets import SECRETS_FILE
from rlrun.store.hub_cache import cache_of
from rlrun.store.job import Job

RUNTIME_FILE = "runtime.pyz"

_SUPERVISOR = """\
#!/bin/sh
# Trains run {id}, going on from its last checkpoint. The output goes to logs/.
set -e
rlrun_dir={folder}
if ! [ "$(dirname "$0")" -ef "$rlrun_dir" ]; then
  echo "This run folder was moved or copied, and its command names the old place. Repeat its train command." >&2
  exit 2
fi
[ ! -f "$rlrun_dir/{secrets}" ] || . "$rlrun_dir/{secrets}"
{cache}# Any Python from 3.10 on will do, and a node may lack the first.
rlrun_python=$({find_python} || echo python3)
case $1 in
  --node | --python) ;;
  *) exec "$rlrun_python" -I "$rlrun_dir/{runtime}" --run-dir="$rlrun_dir" "$@" ;;
esac

# The supervisor comes back here on each node, for each attempt.
"""
_RAY_WORKER = """\
# So do Ray's workers, for these variables.
if [ "$1" = --python ]; then
  rlrun_attempt=--attempt=$2; shift 2
  exec "$rlrun_python" -I "$rlrun_dir/{runtime}" --run-dir="$rlrun_dir" --worker "$rlrun_attempt" -- {python} "$@"
fi
"""


def script(job: Job) -> str:
    command, python = job.command, shlex.quote(job.command.runner[0])
    pythons = dict.fromkeys(filter(None, [sys.executable, job.run.backend.python]))
    text = _SUPERVISOR.format(
        id=job.id,
        folder=shlex.quote(str(job.directory)),
        find_python=" || ".join(f"command -v {shlex.quote(path)}" for path in pythons),
        secrets=SECRETS_FILE,
        cache=_cache(job),
        runtime=RUNTIME_FILE,
    )
    text += f"cd {shlex.quote(command.directory)}\n"
    text += "".join(f"export {name}={shlex.quote(value)}\n" for name, value in command.variables.items())
    if command.starts == "ray" and job.run.launcher.name == "ray":
        text += _RAY_WORKER.format(python=python, runtime=RUNTIME_FILE)
    node_python = python if job.run.backend.container else '"$rlrun_python"'
    lines = [
        f'exec {node_python} -I "$rlrun_dir/{RUNTIME_FILE}" --run-dir="$rlrun_dir" "$@" --',
        shlex.join([*command.runner, command.entrypoint]),
        *(shlex.join(argument.words) for argument in command.arguments),
    ]
    return text + " \\\n  ".join(lines) + "\n"


def _cache(job: Job) -> str:
    """A container, and a job under `--export=NONE`, would look elsewhere than the launch has downloaded to."""
    if (cache := cache_of(job.run)) is None:
        return ""
    places, whose, test = cache.variables(), "unless someone else resumes it", '[ -O "$0" ]'
    if job.run.launcher.name == "ray":
        del places["HF_HOME"], places["HF_TOKEN_PATH"]  # Ray's user may be another, who cannot read the token.
        whose = "unless this node has its own, or cannot use it"
        test = f'[ -z "$HF_HOME$HF_HUB_CACHE" ] && [ -w {shlex.quote(str(cache.models))} ]'
    exports = " ".join(f"{name}={shlex.quote(path)}" for name, path in places.items())
    return f"# The download cache of the run's launch, {whose}.\nif {test}; then\n  export {exports}\nfi\n"
