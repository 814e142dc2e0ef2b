import ast
import contextlib
import json
import re
import tomllib
from collections import Counter

import pytest

from docs import generate
from rlrun import codes
from rlrun.backends.support import exact
from rlrun.cli.main import COMMANDS, main
from rlrun.config import keys
from rlrun.config.catalog import GROUPS
from tests.helpers import HEADLINE, ROOT, job, write_site
from tests.manual import PAGES, SITE_FILE, Reader, blocks, prose

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
BACKEND_HEADINGS = [
    *("Set-up", "Data and rewards", "How keys translate", "Native keys", "What differs", "What rlrun patches"),
    *("Metrics", "Checkpoints", "Versions and forks", "Example"),
]


@pytest.mark.parametrize("name", generate.PAGES)
def test_generated_pages_are_current(name):
    assert (ROOT / "docs" / name).read_text() == generate.PAGES[name](), "run `make docs`"


def test_every_code_has_an_entry_and_every_entry_a_use():
    assert generate.raised_codes().keys() == codes.known()


@pytest.mark.parametrize(
    ("body", "levels"),
    [
        ("return warning('x', '')", {"warning"}),
        ("return finding('error' if mode == 'strict' else 'note', 'x', '')", {"error", "note"}),
        (
            "level = 'note'\n    if mode:\n        level: Level = 'needs'\n    finding(level, 'x', '')",
            {"note", "needs"},
        ),
        ("return finding(mode.level, 'x', '')", {"error"}),
        ("return finding(mode, 'x', '')", set()),
    ],
)
def test_the_scan_finds_a_codes_levels(body, levels):
    source = f"from rlrun.findings import finding, warning\nRULE = Rule(level='error')\ndef check(mode):\n    {body}"
    assert dict(generate.findings_in(source)) == {"x": levels}


@pytest.mark.parametrize(
    ("key", "only", "shown"),
    [
        ("backend.engine", (None, "fsdp", "megatron"), ""),
        ("backend.engine", ("fsdp", "megatron"), "only `fsdp` or `megatron`"),
        ("env.shuffle", (True, False), ""),
        ("optim.micro_batch_size", (1, None), "only `1` or `null`"),
    ],
)
def test_the_support_table_omits_a_complete_list(key, only, shown):
    assert generate.restriction(key, exact("read", only=only)) == shown


@pytest.mark.parametrize("name", generate.FRAMEWORKS)
def test_backend_pages_have_the_same_headings(name):
    headings = re.findall(r"(?m)^## (.*)", prose((ROOT / "docs" / f"{name}.md").read_text()))
    assert headings == BACKEND_HEADINGS


def test_no_code_has_two_entries():
    files = (tomllib.loads(file.read_text()) for file in (ROOT / "src").rglob("codes.toml"))
    entries = Counter(code for headings in files for meanings in headings.values() for code in meanings)
    assert [code for code, number in entries.items() if number > 1] == []


@pytest.mark.heavy
@each_page
def test_a_reader_can_follow_the_page(rlrun, page):
    Reader(rlrun).follow(page.read_text())


@pytest.mark.parametrize(
    ("language", "text", "complaint"),
    [
        ("sh", "train optim.rate=1", "unknown-key"),
        ("sh", "rlrun status --wide", "does not take --wide"),
        ("sh", "sbatch job.sh", "does not know how"),
        ("", "train", "known language"),
        ("text", "rlrun list", "belong in sh or console"),
        ("console", "$ rlrun --version\nrlrun 0.0.0", "The manual shows"),
    ],
)
def test_a_stale_or_unchecked_example_is_caught(rlrun, language, text, complaint):
    with pytest.raises(AssertionError, match=complaint):
        Reader(rlrun).follow(f"```{language}\n{text}\n```\n")


def test_commands_within_sentences_have_real_flags_and_keys(capfd):
    def flags_of(command):
        with contextlib.suppress(SystemExit):
            main([command, "--help"])
        return set(re.findall(r"(?<![\w-])--?[\w-]+", capfd.readouterr().out))

    flags = {command: flags_of(command) for command in COMMANDS}
    quoted = [found for page in PAGES for found in re.findall(r"`([^`]+)`", prose(page.read_text()))]
    typed = [text.removeprefix("rlrun ").split() for text in quoted if re.match(r"(rlrun|train) \S", text)]
    assert typed
    for command, *words in typed:
        assert {word for word in words if re.match(r"--?\w", word)} <= flags[command], words
        names = [word.partition("=")[0] for word in words if re.match(r"[a-z][\w.-]*=", word)]
        assert [name for name in names if name not in GROUPS and not keys.is_known(name)] == []


def test_the_files_shown_are_valid():
    shown = [block for page in PAGES for block in blocks(page.read_text())]
    parsers = {"json": json.loads, "toml": tomllib.loads, "python": ast.parse}
    for block in shown:
        if block.language in parsers:
            assert parsers[block.language](block.text)
        elif block.language in ("yaml", "yml"):
            assert block.file, f"its first line must name its file:\n{block.text}"
    sites = [block for block in shown if block.file == SITE_FILE]
    assert sites
    for block in sites:
        write_site(block.text)
        assert job(*HEADLINE).run.launcher.account
        assert job("model=qwen3_8b").run.backend.python


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert [page.name for page in others if f"](docs/{page.name}" not in readme.read_text()] == []


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = prose((page.parent / target if target else page).read_text(errors="replace"))
        headings = [
            re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-") for line in re.findall(r"(?m)^#+ .*", text)
        ]
        assert not anchor or anchor in headings
