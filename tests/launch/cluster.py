"""A real SLURM for tests, and the light trainers that they launch."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from rlrun.config.overrides import format_value
from tests.conftest import Result
from tests.helpers import AWKWARD, RIGS, ROOT, TINY, require_rig, typed, wait_until, write, write_site

RAY_PYTHON = ROOT / ".rigs" / "ray" / "bin" / "python"
RLRUN = (sys.executable, "-m", "rlrun")
COUNTER = (*TINY, "backend.entrypoint=counter", f"backend.variables.PYTHONPATH={format_value(str(RIGS))}")
COUNTER += ("run.steps=6", "run.save_every=2")
FROM_THE_HUB = ("model=hf", "model.path=lab/small", *COUNTER[1:], "backend.variables.READ=1")
MODEL_FILES = {"config.json": "{}", "model.safetensors": "weights", "tokenizer.json": "words"}
MODEL_FILES["tokenizer_config.json"] = "{}"
APPTAINER = ROOT / ".rigs" / "apptainer" / "bin"
SECRET = "planted-value-0f-a-secret"
MARK = "RLRUN_TEST"
"""A variable that every process of a test inherits."""

_PIECES = [*AWKWARD, "$(touch pwned)", "${HOME}", "$HOME", "%j", "%A", "\\n", "\n", "\r\n", "\t", "'\"'", "--", "日本"]


def any_text(rng, pieces=8):
    return "x" + "".join(rng.choices(_PIECES, k=pieces)) + "x"


def variables(**values):
    return [typed(f"backend.variables.{name}", str(value)) for name, value in values.items()]


def starts(folder):
    file = Path(folder, "starts.jsonl")
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def bypasses_both_nodes(seen):
    wanted = {"localhost", "127.0.0.1", "n1", "n2", "10.77.0.1", "10.77.0.2"}
    return all(wanted <= set(seen[name].split(",")) for name in ("no_proxy", "NO_PROXY"))


def release(root="outputs"):
    Path(root, "release").touch()


def own_processes(word=""):
    """Those of this test, on any node."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_ours = process.pid != os.getpid() and process.environ().get(MARK) == os.environ[MARK]
            if is_ours and word in " ".join(process.cmdline()):
                found.append(process)
    return found


def holders_of(secret, folder="."):
    """The files that hold it, and the processes that have it as an argument."""
    files = [path for path in Path(folder).rglob("*") if path.is_file() and not path.is_symlink()]
    found = []
    for path in files:
        with contextlib.suppress(OSError):
            found += [path.name] if secret.encode() in path.read_bytes() else []
    listing = psutil.process_iter(["cmdline"])
    return found + [process for process in listing if secret in " ".join(process.info["cmdline"] or ())]


def megatron_site(**more):
    checkout = write("Megatron LM/examples/rl/environment_configs/dapo.yaml", "[]").parents[3]
    shutil.copy(RIGS / "train_rl.py", checkout)
    shutil.copy(RIGS / "megatron_rl.py", checkout / "megatron.py")
    write(checkout / "latest_checkpointed_iteration.txt", "release")
    for name in ("BytedTsinghua-SIA___dapo-math-17k", "Maxwell-Jia___aime_2024"):
        write(f"data sets/{name}/default/0.0.0/abc/dataset_info.json", "")
    prepared = {"HF_DATASETS_CACHE": os.path.abspath("data sets")}
    site = {
        "backends": {"megatron": {"python": sys.executable, "checkout": str(checkout), "variables": prepared}},
        "models": {"nemotron5_56b": {"megatron_checkpoint": str(checkout), "tokenizer": str(write(AWKWARD, ""))}},
    }
    write_site(json.dumps(site | more))
    return checkout


def publish_model(*more):
    """On the hub of the `hub` fixture, beside files that nothing needs."""
    for name, content in (MODEL_FILES | dict.fromkeys(["pytorch_model.bin", "README.md", *more], "")).items():
        file = write(f"hub/models/lab/small/{name}", content)
    return file.parent


def in_apptainer(monkeypatch):
    """Overrides for an image whose system is this machine's, and whose interpreter is at a path that only it has."""
    require_rig(APPTAINER.exists(), "Apptainer is not installed: run `make rigs`")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{APPTAINER}")
    monkeypatch.setenv("APPTAINER_NO_PRIVS", "1")  # As any user but root would have it.
    monkeypatch.setenv("APPTAINER_NO_MOUNT", "tmp,home,cwd")  # They would show it all of a test's files.
    system = [path for path in ("/usr", "/bin", "/lib", "/lib64", "/etc", sys.base_prefix) if os.path.exists(path)]
    for path in ("/proc", "/sys", "/dev", "/tmp", "/inside", *system):
        Path(f"image{path}").mkdir(parents=True, exist_ok=True)
    Path("image/inside/python").symlink_to(os.path.realpath(sys.executable))
    mounts = f"backend.mounts={json.dumps([*system, str(ROOT / 'tests')])}"
    return ["backend.container=image", "backend.container_runtime=apptainer", "backend.python=/inside/python", mounts]


def ray_run(nodes, gpus):
    """Overrides for a verl run whose entry point is a small Ray program."""
    for name in ("config.json", "model.safetensors", "tokenizer_config.json", "tokenizer.json"):
        write(f"weights/{name}", "{}")
    write("rows.parquet", "")
    return [
        *("model=qwen3_0_6b", "backend=verl", "env=native", "model.path=weights", "env.train_data=rows.parquet"),
        *(f"hardware.nodes={nodes}", f"hardware.gpus_per_node={gpus}", "run.steps=2", "run.save_every=1"),
        "run.eval_every=null",
        typed("backend.python", str(RAY_PYTHON)),
        typed("backend.entrypoint", str(RIGS / "ray_trainer.py")),
    ]


class Cluster:
    def __init__(self, *, accounting=False):
        programs = ["slurmctld", "slurmd", "sbatch", "munged", "ip", *["slurmdbd", "mariadbd"] * accounting]
        missing = [program for program in programs if not shutil.which(program)]
        require_rig(not missing, f"the SLURM rig needs {', '.join(missing)}: see .ci/run")
        probe = subprocess.run(["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"], capture_output=True)
        require_rig(probe.returncode == 0, "the SLURM rig needs root, to make namespaces")
        self.state = Path(tempfile.mkdtemp(prefix="slurm-"))
        try:
            variables = {name: value for name, value in os.environ.items() if name != MARK}
            subprocess.run([RIGS / "slurm/up.sh", self.state, *["accounting"] * accounting], check=True, env=variables)
        except BaseException:
            self.close()
            raise

    def close(self):
        subprocess.run([RIGS / "slurm/down.sh", self.state], check=True)
        shutil.rmtree(self.state)

    def on(self, host, *command):
        return [self.state / "on", host, *command]

    def call(self, *command, host="login"):
        ran = subprocess.run(self.on(host, *command), capture_output=True, text=True, timeout=900)
        return Result(ran.returncode, ran.stdout, ran.stderr)

    def ask(self, *command):
        result = self.call(*command)
        assert result.status == 0, result.err
        return result.out.strip()

    def rlrun(self, *arguments, host="login"):
        result = self.call(*RLRUN, *arguments, host=host)
        assert "rlrun/cli/main.py" not in result.err, "a traceback"
        return result

    def submit(self, *arguments):
        """The runs of a `train` that succeeded."""
        result = self.rlrun("train", *arguments, "--json")
        assert result.status == 0, [part["findings"] for part in (result.json, *result.json["runs"])] + [result.err]
        return result.json["runs"]

    def status(self, *arguments):
        return self.rlrun("status", "--json", *arguments).json["runs"]

    def queue(self, form="%i", *options):
        return self.ask("squeue", "--noheader", "--array", f"--format={form}", *options).splitlines()

    def drain(self, seconds=600):
        wait_until(lambda: not self.queue(), seconds, every=0.3)

    def preempt(self):
        urgent = ("--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
        self.ask("sbatch", "--wait", *urgent)

    def clear(self):
        self.ask("scancel", "--me")
        self.drain()
        for process in own_processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
