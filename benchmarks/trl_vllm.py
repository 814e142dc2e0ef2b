"""Starting TRL beside the CPU build of vLLM, which is in the environment of the tests' SkyRL: `make rigs`."""

import importlib.util
import subprocess
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

RIGS = Path(__file__).resolve().parents[1] / ".rigs"
PYTHON = RIGS / "skyrl/env/bin/python"
# vLLM probes outside addresses and listens on every interface, so it gets a network that has only loopback.
ISOLATED = ["unshare", "--net", "--uts", "sh", "-c", 'ip link set lo up && hostname localhost && exec "$@"', "sh"]
VARIABLES = {
    "HOME": RIGS / "peers/vllm",  # It keeps the compiled model here.
    "TORCHINDUCTOR_CACHE_DIR": RIGS / "peers/vllm/inductor",
    "PYTHONPYCACHEPREFIX": RIGS / "peers/vllm/bytecode",
    "PYTHONDONTWRITEBYTECODE": "",
    "HF_HUB_CACHE": HF_HUB_CACHE,
    "HF_HUB_OFFLINE": 1,
    "GLOO_SOCKET_IFNAME": "lo",
    "DO_NOT_TRACK": 1,
    "VLLM_NO_USAGE_STATS": 1,
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_KVCACHE_SPACE": 1,  # In GiB: twice what 32 samples of 512 tokens need.
    "OMP_NUM_THREADS": 1,
}


def why_not(bf16):
    """Return the reason that the pair cannot be timed, if there is one."""
    if not bf16:
        return "TRL runs vLLM in the checkpoint's bf16"
    if not PYTHON.exists():
        return "`make rigs` installs it"
    if subprocess.run(["env", *ISOLATED, "true"], capture_output=True, check=False).returncode:
        return "it runs only in a network namespace, which needs root, unshare and ip"
    return None


def python(folder):
    """Return the command of an interpreter that has vLLM, and this one's TRL and rlrun, through links in `folder`."""
    folder.mkdir(exist_ok=True)
    for name in ("trl", "rlrun"):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    variables = [f"{name}={value}" for name, value in (VARIABLES | {"PYTHONPATH": folder}).items()]
    return [*ISOLATED, "env", *variables, PYTHON]
