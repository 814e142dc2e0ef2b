import re
import shlex
import tomllib
from collections import Counter

import pytest

from docs.generate import PAGES, raised_codes
from rlrun import codes
from tests.helpers import HEADLINE, ROOT, job, write, write_site

DOCS = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [block for page in DOCS for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


@pytest.mark.parametrize("name", PAGES)
def test_generated_pages_are_current(name):
    assert (ROOT / "docs" / name).read_text() == PAGES[name](), "run `make docs`"


def test_every_code_has_an_entry_and_every_entry_a_use():
    assert raised_codes().keys() == codes.known()


def test_no_code_has_two_entries():
    files = (tomllib.loads(file.read_text()) for file in (ROOT / "src").rglob("codes.toml"))
    entries = Counter(code for headings in files for meanings in headings.values() for code in meanings)
    assert [code for code, number in entries.items() if number > 1] == []


@pytest.mark.parametrize(
    "line", [line for block in blocks("sh") for line in block.splitlines() if line.startswith("train")]
)
def test_each_train_command_plans(train, line):
    assert train(*shlex.split(line, comments=True)[1:], "--dry-run").status == 0


def test_the_errors_shown_are_the_real_ones(train):
    examples = re.findall(r"\$ train (.*)\n(error[^$]*)", "".join(blocks("console")))
    assert examples
    for arguments, shown in examples:
        assert " ".join(shown.split()) in " ".join(train(*shlex.split(arguments)).err.split())


def test_the_output_shown_is_the_real_one(rlrun):
    examples = re.findall(r"\$ rlrun (.*)\n([^$]*)", "".join(blocks("console")))
    assert examples
    for arguments, shown in examples:
        assert shown.split() == rlrun(*shlex.split(arguments)).out.split()


def test_the_example_files_work():
    for block in blocks("yaml"):
        if named := re.match(r"# (conf/\S+), for `train (.*)`", block):
            write(named[1], block)
            assert job(*named[2].split())
        else:
            write_site(block)
            assert job(*HEADLINE).run.backend.python


@pytest.mark.parametrize("page", DOCS, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text(errors="replace")
        headings = [
            re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-") for line in re.findall(r"(?m)^#+ .*", text)
        ]
        assert not anchor or anchor in headings
