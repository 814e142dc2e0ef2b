"""The page, in a real browser."""

import random
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.report.planting import plant, plant_grid, rename, rewrite

HOSTILE = "</script><script>document.title='run'</script><img src=x onerror=\"document.title='run'\">"


@pytest.fixture
def open_page(rlrun, browser):
    def call(*arguments):
        assert rlrun("report", "--html", "page.html", *arguments).status == 0
        browser.get(Path("page.html").absolute().as_uri())
        return browser

    yield call
    # A script's error shows here, and so does any attempt to fetch something.
    assert browser.get_log("browser") == []


def find(page, selector):
    return page.find_elements(By.CSS_SELECTOR, selector)


def texts(page, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(part => part.textContent)"
    return [" ".join(text.split()) for text in page.execute_script(script, selector)]


def curves(page):
    return sorted(find(page, "#curves .line"), key=lambda line: line.get_attribute("data-setting"))


def sort(page, heading):
    page.find_element(By.XPATH, f"//table[@id='settings']//button[.='{heading}']").click()


def test_the_page_shows_the_verdict_curves_effects_and_heat_map(open_page):
    plant_grid(0.2)
    page = open_page()
    assert texts(page, "#verdict strong") == ["A clear winner."]
    lines, bands = curves(page), find(page, "#curves .band")
    assert len(lines) == len(bands) == 4
    # From 0, the lines rise to 0.9, 0.7, 0.5 and 0.5.
    heights = [line.rect["height"] for line in lines]
    assert [height / heights[0] for height in heights] == pytest.approx([1, 7 / 9, 5 / 9, 5 / 9], abs=0.02)
    assert all(band.rect["height"] > 0 for band in bands)
    assert [text.split()[0] for text in texts(page, "#effects td:nth-child(3)")] == ["+0.300", "+0.100"]
    assert len(find(page, "#axes svg")) == 2
    assert texts(page, ".heat .cell") == [f"{score:.3f} ± 0.025" for score in (0.5, 0.5, 0.7, 0.9)]
    shades = [float(cell.value_of_css_property("background-color")[:-1].split()[-1]) for cell in find(page, ".cell")]
    assert shades[0] == shades[1] < shades[2] < shades[3]


def test_the_table_sorts_by_number_and_keeps_blanks_last(open_page):
    scores = {2: -0.5, 4: -0.25, 16: 1e-7, 32: 0}
    folders = plant("algorithm.group_size=2,4,16,32", score=lambda run: scores[run.algorithm.group_size])
    rewrite(folders[-1], [], "failed")
    page = open_page()
    orders = []
    for heading in ("group_size", "group_size", "eval_reward", "eval_reward"):
        sort(page, heading)
        orders.append(" ".join(texts(page, "#settings tbody td:nth-child(2)")))
    assert orders == ["2 4 16 32", "32 16 4 2", "2 4 16 32", "16 4 2 32"]


def test_pointing_at_a_row_picks_out_its_curve(open_page):
    plant_grid(0.2)
    page = open_page()
    webdriver.ActionChains(page).move_to_element(find(page, "#settings tbody tr")[1]).perform()
    assert [line.value_of_css_property("opacity") == "1" for line in curves(page)] == [0, 1, 0, 0]


def test_users_text_stays_text(open_page):
    first, second = plant(r"+env.variables.MODE='<b>$\frac$</b>','=1+1 日本'")
    rename(first, HOSTILE)
    rename(second, "=1+1\ud800")
    rewrite(first, [{"step": 4, "eval_reward": 1, HOSTILE: 2}], "failed", HOSTILE)
    page = open_page(HOSTILE, second)
    assert page.title.startswith(HOSTILE)
    assert (len(find(page, "script")), find(page, "img")) == (1, [])
    assert texts(page, "#runs tbody td:last-child") == [HOSTILE, r"=1+1\ud800"]
    assert {r"<b>$\frac$</b>", "=1+1 日本"} <= set(texts(page, "#axes svg text"))
    assert HOSTILE in texts(page, "figcaption")
    assert HOSTILE in texts(page, "#caveats")[0]


def test_a_search_is_plotted_against_each_key_and_fits_a_phone_in_the_dark(open_page):
    draw = random.Random(0)
    for _ in range(10):
        plant(f"optim.lr={10 ** draw.uniform(-6, -2)}", f"algorithm.kl_beta={draw.random()}")
    page = open_page()
    assert sorted(texts(page, "#axes figcaption")) == [f"eval_reward at step 4, by {key}" for key in ("kl_beta", "lr")]
    assert (len(find(page, "#curves .line")), find(page, "#heat")) == (8, [])
    phone = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    page.execute_cdp_cmd(
        "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
    )
    width = page.execute_script("return document.documentElement.scrollWidth")
    paper = find(page, "body")[0].value_of_css_property("background-color")
    page.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert width <= 390
    assert all(int(part) < 64 for part in paper.removeprefix("rgba(").split(",")[:3])
