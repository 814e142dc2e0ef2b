"""`rlrun samples`, in the terminal, as data, and as a page in a real browser."""

import csv
import io
import re
from pathlib import Path

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from rlrun.report import sample_page
from rlrun.runtime.sample_log import SampleLog, path_of
from rlrun.runtime.sample_metrics import Played, Sample
from tests.report.planting import plant, plant_samples

FIELDS = "step split source group prompt response answer score parts tokens finish failure"
HOSTILE = (
    "</script><script>document.title='run'</script><img src=x onerror=\"document.title='run'\">",
    "\x1b[2J\x1b]0;title\x07\x9b31m\u202e[bold]red[/bold]\nstep 9, group 9 of train",
    "=1+1",
    "$data ${js} <!-- \u2028",
)


@pytest.fixture
def folder():
    return plant_samples()


@pytest.fixture
def hostile():
    (folder,) = plant("run.name='<b>name</b>'")
    group = [Sample(HOSTILE[0], text, 0, 1, "stop", text, {text: 1}, text) for text in HOSTILE]
    SampleLog(folder).add(1, "train", [group])
    return folder


def responses(result):
    return [sample["response"] for sample in result.json["samples"]]


def test_json_has_every_training_sample_and_each_flag_narrows_it(rlrun, folder):
    every = rlrun("samples", folder, "--json")
    assert (len(responses(every)), " ".join(every.json["samples"][0]), every.json["findings"]) == (36, FIELDS, [])
    assert responses(rlrun("samples", folder, "--json", "--step=2", "--group=1")) == [f"2 1 {at}" for at in range(4)]
    assert responses(rlrun("samples", folder, "--json", "--step=1", "--best=3")) == ["1 1 0", "1 2 0", "1 2 1"]
    assert responses(rlrun("samples", folder, "--json", "--step=3", "--worst=3")) == ["3 0 2", "3 0 3", "3 1 3"]
    assert responses(rlrun("samples", folder, "--json", "--grep=three AT 2")) == [f"2 2 {at}" for at in range(4)]
    assert responses(rlrun("samples", folder, "--json", "--failed")) == []
    held_out = rlrun("samples", folder, "--json", "--eval", "--group=1").json["samples"]
    assert [(one["step"], one["split"], one["prompt"]) for one in held_out[::4]] == [
        (0, "eval", "held b"),
        (3, "eval", "held b"),
    ]


def test_the_terminal_shows_the_newest_step_or_one_prompt_at_every_step(rlrun, folder):
    assert re.findall(r"^step .*", rlrun("samples", folder).out, re.M) == [
        f"step 3, group {at} of train" for at in range(3)
    ]
    out = rlrun("samples", folder, "--eval", "--grep", "held a").out
    assert re.findall(r"^step .*", out, re.M) == ["step 0, group 0 of held_out", "step 3, group 0 of held_out"]
    assert "--eval looks among" in rlrun("samples", folder, "--grep", "held a").out


def test_a_long_text_keeps_its_ends_unless_all_is_asked_for(rlrun):
    folder = plant_samples(response="start" + "x" * 5000 + "end")
    short, full = (rlrun("samples", folder, "--best=1", *flags).out for flags in ((), ("--full",)))
    assert all(part in short for part in ("| startx", "4,408 more characters", "xend\n"))
    assert (len(short) < 1000, "x" * 5000 in full) == (True, True)


def test_per_prompt_gives_pass_rates_and_of_the_newest_evaluation(rlrun, folder):
    prompts = rlrun("samples", folder, "--per=prompt", "--json").json["prompts"]
    assert [(one["prompt"], one["samples"], one["pass_rate"]) for one in prompts[:2]] == [
        ("one", 12, 0.25),
        ("two", 12, 0.5),
    ]
    rows = csv.DictReader(io.StringIO(rlrun("samples", folder, "--per=prompt", "--eval", "--csv").out))
    assert [(row["prompt"], row["pass_rate"]) for row in rows] == [("held a", "0.5"), ("held b", "0.75")]
    assert (
        "Of 2 prompts at step 0, 2 never passed" in rlrun("samples", folder, "--per=prompt", "--eval", "--step=0").out
    )


def test_a_models_text_stays_text_in_the_terminal_and_the_csv(rlrun, hostile):
    for flags in ((), ("--per=prompt",), ("--json",), ("--csv",), ("--per=prompt", "--csv")):
        assert not re.search("[\x1b\x07\x9b]", rlrun("samples", hostile, *flags).out)
    out = rlrun("samples", hostile).out
    assert (len(re.findall("^step", out, re.M)), "[bold]red[/bold]" in out, "\u202e" in out) == (1, True, False)
    rows = list(csv.DictReader(io.StringIO(rlrun("samples", hostile, "--csv").out, newline="")))
    assert (" ".join(rows[0]), rows[0]["response"], rows[2]["response"], rows[2]["answer"]) == (
        FIELDS,
        HOSTILE[0],
        "'=1+1",
        "'=1+1",
    )
    assert responses(rlrun("samples", hostile, "--json")) == list(HOSTILE)


def test_a_damaged_line_is_named_and_the_others_are_shown(rlrun, folder):
    with path_of(folder, "train", 2).open("ab") as file:
        file.write(b'[1]\n\xff\n{"step": 2}\n{"step": 2, "sp')
    found = rlrun("samples", folder, "--json")
    assert (len(responses(found)), "such as line 13" in found.json["findings"][0]["message"]) == (36, True)


@pytest.mark.parametrize(
    ("flags", "part"),
    [
        ("--step=9", "from 1 to 3; the nearest is --step 3"),
        ("--step=0", "--eval has that step's"),
        ("--best=0", "'0' is not a whole number from 1"),
        ("--best=1 --worst=1", "only one of --best and --worst"),
        ("--html=page.txt", "does not end in .html"),
    ],
)
def test_what_cannot_be_shown_is_refused(rlrun, folder, flags, part):
    refused = rlrun("samples", folder, *flags.split())
    assert (refused.status, part in refused.err) == (2, True), refused.err


def test_clean_drops_the_log_only_when_asked(rlrun, folder):
    rlrun("clean", "--yes")
    assert rlrun("samples", folder).status == 0
    assert "samples" in rlrun("clean", "--yes", "--samples").out
    assert "`rlrun clean --samples` has removed them" in rlrun("samples", folder).err
    assert (folder / "metrics.jsonl").exists()
    assert "run.save_samples=0" in rlrun("samples", *plant("run.save_samples=0", "run.seed=1")).err


def test_a_page_of_a_long_log_is_bounded_and_says_so(rlrun, monkeypatch):
    monkeypatch.setattr(sample_page, "_MOST_CHARACTERS", 40_000)
    folder = plant_samples(steps=range(1, 101), response="x" * 300)
    rlrun("samples", folder, "--grep=x", "--html", "page.html")
    assert Path("page.html").stat().st_size < 70_000
    rlrun("samples", folder, "--best=8", "--html", "page.html")
    assert "leaves out" not in Path("page.html").read_text()
    rlrun("samples", folder, "--html", "page.html")
    page = Path("page.html").read_text()
    assert all(part in page for part in ("40 of the 100 steps", "leaves out 80 training groups", '"step": 100,'))


@pytest.fixture
def open_page(rlrun, browser):
    def call(folder):
        assert rlrun("samples", folder, "--html", "page.html").status == 0
        browser.get(Path("page.html").absolute().as_uri())
        return browser

    yield call
    assert browser.get_log("browser") == []


def texts(page, selector):
    return page.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(one => one.textContent)", selector
    )


def choose(page, **values):
    for name, value in values.items():
        Select(page.find_element(By.ID, name)).select_by_value(value)


def test_the_page_sorts_searches_and_follows_a_held_out_prompt(open_page, folder):
    page = open_page(folder)
    assert texts(page, "h2") == [f"Step 3, group {at}" for at in range(3)]
    first, second, *_ = page.find_elements(By.TAG_NAME, "article")
    assert first.location["y"] == second.location["y"]
    choose(page, step="all", order="worst")
    assert (texts(page, "h2")[0], texts(page, "#count")) == ("Step 1, group 0", ["9 groups"])
    page.find_element(By.ID, "search").send_keys("three at 2")
    assert texts(page, ".response") == ["2 2 3", "2 2 0", "2 2 1", "2 2 2"]
    page = open_page(folder)
    choose(page, split="eval")
    page.find_elements(By.CLASS_NAME, "follow")[1].click()
    assert (texts(page, "h2"), texts(page, ".prompt")) == (["Step 0, group 1", "Step 3, group 1"], ["held b"] * 2)


def test_a_models_text_stays_text_in_the_page(open_page, hostile):
    page = open_page(hostile)
    assert (page.title, texts(page, ".response")) == ("Samples of <b>name</b>", list(HOSTILE))
    assert (texts(page, "img, b"), len(texts(page, "script"))) == ([], 2)


def test_the_page_shows_and_searches_an_episodes_turns_after_its_prompt(open_page):
    (folder,) = plant()
    roles = ["user", "assistant", "user", "assistant", "tool", "assistant"]
    said = ["An example?", "Its answer", "Go", "first", HOSTILE[0], "last"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, said, strict=True)]
    SampleLog(folder).add(1, "train", [[Sample("Go", "last", 1, 2, "turns", played=Played("[]", messages, 2, 1, 0))]])
    page = open_page(folder)
    page.find_element(By.ID, "search").send_keys("onerror")
    assert (texts(page, "article pre"), texts(page, ".observation")) == (said[3:], [HOSTILE[0]])
    assert texts(page, "article span") == ["2 tokens · out of turns"]
