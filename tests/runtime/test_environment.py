"""What a trainer finds around it."""

import json
import os
import resource
import socket
import subprocess
import urllib.request

import pytest

from rlrun.runtime import environment
from tests.helpers import write
from tests.launch.cluster import SECRET
from tests.runtime.test_supervisor import SAVE, frozen

PROXY = "http://127.0.0.1:9"


def printed(program, **options):
    folder = frozen(f"{SAVE}; {program}")
    subprocess.run(folder.path / "run.sh", check=True, **options)
    return folder.log().read_text()


def test_a_login_shells_limit_on_open_files_is_raised():
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))

    program = "import resource; print(resource.getrlimit(resource.RLIMIT_NOFILE))"
    assert printed(program, preexec_fn=limit) == "(1000, 1000)\n"


def test_a_proxy_is_bypassed_for_this_node_and_for_nothing_else_new(monkeypatch):
    for name, value in {"HTTP_PROXY": PROXY, "no_proxy": ".site.test", "NO_PROXY": "other.test"}.items():
        monkeypatch.setenv(name, value)
    lower, upper = json.loads(
        printed("import json; print(json.dumps([os.environ[n] for n in ('no_proxy', 'NO_PROXY')]))")
    )
    assert lower == upper
    direct = ["localhost", "127.0.0.1", "0.0.0.0", socket.gethostname(), "a.site.test", "other.test"]
    hosts = [*direct, "hub.test"]
    assert [host for host in hosts if urllib.request.proxy_bypass_environment(f"{host}:80", {"no": lower})] == direct


@pytest.mark.parametrize("name", ["no_proxy", "NO_PROXY"])
def test_a_star_stays_alone_since_only_then_it_means_all(monkeypatch, name):
    monkeypatch.setattr(os, "environ", {name: "*"})
    environment.bypass_proxy(["n1"])
    assert os.environ == {"no_proxy": "*", "NO_PROXY": "*"}


def test_the_token_of_hf_auth_login_is_masked(monkeypatch):
    monkeypatch.setenv("HF_TOKEN_PATH", str(write("token", f"{SECRET}\n")))
    assert printed("print(open(os.environ['HF_TOKEN_PATH']).read().strip())") == "[secret]\n"


def test_a_failed_runs_last_lines_have_no_colour_codes():
    folder = frozen(r"print('\x1b[36m(worker pid=7)\x1b[0m no luck'); exit(1)")
    subprocess.run(folder.path / "run.sh")
    assert folder.last_log_lines(1) == ["(worker pid=7) no luck"]
