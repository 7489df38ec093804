"""The HTML report in Chromium, with the network off."""

import os

import pytest
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from support import tool


@pytest.fixture(scope="module")
def page(runs):
    options = webdriver.ChromeOptions()
    options.binary_location = tool("chromium")
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    for flag in [*flags, "--window-size=1280,900", *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(tool("chromedriver"))) as browser:
        browser.set_network_conditions(offline=True, latency=0, throughput=0)
        browser.get((runs.out / "report.html").as_uri())
        yield browser


def find(place, selector):
    return place.find_elements("css selector", selector)


def test_the_worst_benchmark_opens_with_its_plots(page):
    first = find(page, "details")[0]
    WebDriverWait(page, 60).until(lambda _: len(find(first, ".gtitle")) == 6)
    titles = [title.text for title in find(first, ".gtitle")]
    assert titles[:3] == ["Step times", "Step times by rank", "Peak memory"]
    assert titles[3:5] == ["Tensor memory after each step", "Causes"]
    assert "orange is slower than the baseline" in titles[5]
    assert "the step: 50 ms (+40)" in [box.text for box in find(first, ".iciclelayer .slicetext")]
    assert len(find(first, ".violinlayer .trace")) == 2
    assert len(find(first, ".scatterlayer .trace")) == 2 + 2
    assert find(page, "h1")[0].text == "recbench: failed; not judged: 1 skipped"


def test_users_text_stays_text_in_the_table_and_in_plots(page, runs):
    first = find(page, "details")[0]
    WebDriverWait(page, 60).until(lambda _: len(find(first, ".gtitle")) == 6)
    assert find(first, ".label")[0].text == f"test_it.py::test_odd ({runs.odd})"
    assert "1. test_it.<b>f</b>" in [tick.text for tick in find(first, ".ytick")]
    assert any(box.text.startswith("<b>f</b> test_it.py:") for box in find(first, ".slicetext"))
    assert find(page, "img") == []


def test_a_click_draws_another_and_nothing_goes_wrong(page):
    last = find(page, "details")[-1]
    assert find(last, ".gtitle") == []
    find(last, "summary")[0].click()
    WebDriverWait(page, 60).until(lambda _: find(last, ".gtitle"))
    assert [line for line in page.get_log("browser") if line["level"] == "SEVERE"] == []
