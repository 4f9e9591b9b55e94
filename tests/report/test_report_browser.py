"""The report in Chromium."""

import pytest
from report_runs import change, copy_of, diagnose, diagnose_many, give_front

from netcarve.job.commands.report import write_report
from netcarve.job.folder import RunFolder

webdriver = pytest.importorskip("selenium.webdriver")
MARKUP = [
    "</script><script>document.title='ran'</script>",
    '"><img class=intruder src=x onerror="document.title=\'ran\'">',
    "</svg></table><b class=intruder>{{ 7 * 7 }}&amp;<!--",
    "caf\udce9" + "w" * 100,
]


def show(browser, run, width, scheme):
    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 600}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    colours = {"name": "prefers-color-scheme", "value": scheme}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [colours]})
    browser.get(write_report(RunFolder(run)).absolute().as_uri())
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert browser.execute_script("return [...document.images].every(image => image.naturalWidth)")
    assert not browser.execute_script("return performance.getEntriesByType('resource').length")
    assert not browser.get_log("browser")
    return lambda selector: browser.find_element("css selector", selector)


def test_markup_stays_text_and_the_front_answers_to_pointer_and_keys(browser, finished):
    run = copy_of(finished.path, "<b class=intruder> run")
    give_front(run)
    diagnose(run, MARKUP, [0, 1, 1, 2, 3], [1, 2, 2, 0, 0])
    change(run / "result.json", warnings=MARKUP)
    change(run / "settings.json", "request", data=f"/{MARKUP[1]}")
    find = show(browser, run, 1200, "light")
    assert browser.title.startswith(MARKUP[1]) and not browser.find_elements("css selector", ".intruder")
    for part in ("#warnings", "#confusion", "#mistakes"):
        assert all(name.replace("\udce9", "\ufffd") in find(part).text for name in MARKUP)
    assert "Network 5" in find("#front").text
    webdriver.ActionChains(browser, duration=0).move_to_element(find("g[data-point='3']")).perform()
    assert "netcarve export '<b class=intruder> run' --pick 3" in find("#front").text
    browser.execute_script("arguments[0].focus()", find("g[data-point='5']"))
    webdriver.ActionChains(browser).send_keys(webdriver.Keys.TAB).perform()
    assert "Network 8" in (text := find("#front").text) and "Network 3" not in text
    find("#matrix").send_keys(webdriver.Keys.DOWN, webdriver.Keys.RIGHT, webdriver.Keys.RIGHT)
    assert find("#readout").text == f"{MARKUP[1]} taken for {MARKUP[2]}: 2 of 2"


def test_a_hundred_classes_fit_a_dark_phone_and_answer_to_a_tap(browser, finished):
    def tap(selector, across=0.5, down=0.5):
        script = "arguments[0].scrollIntoView({block: 'center'}); return arguments[0].getBoundingClientRect()"
        box = browser.execute_script(script, find(selector))
        place = {"x": box["x"] + across * box["width"], "y": box["y"] + down * box["height"]}
        for kind, points in (("touchStart", [place]), ("touchEnd", [])):
            browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    run = copy_of(finished.path)
    give_front(run)
    diagnose_many(run, [f"{n} {MARKUP[n % 3]}" for n in range(100)])
    find = show(browser, run, 360, "dark")
    assert sum(map(int, find("body").value_of_css_property("background-color")[5:].split(",")[:3])) < 100
    tap("#matrix", 0.605, 0.305)
    assert find("#readout").text.startswith(f"30 {MARKUP[0]} taken for 60 {MARKUP[0]}: ")
    tap("g[data-point='3']")
    assert "Network 3" in find("#front").text
