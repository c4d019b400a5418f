"""Headless Chromium, which can reach nothing but loopback, and ways to drive a page with it."""

import shutil

import pytest
from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver.chrome.service import Service
from selenium.webdriver.common.by import By

from tests.server.lab import until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DRIVER = shutil.which("chromedriver")
needs_chromium = pytest.mark.skipif(
    not (CHROMIUM and DRIVER),
    reason="the dashboard's tests need Chromium: apt-get install chromium chromium-driver",
)
_FLAGS = (
    "--headless=new",
    "--no-sandbox",  # It cannot start as root, nor in most containers, with one.
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1400,1000",
)


class Browser:
    def __init__(self):
        options = webdriver.ChromeOptions()
        options.binary_location = CHROMIUM
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
        for flag in _FLAGS:
            options.add_argument(flag)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("no_proxy", "localhost,127.0.0.1")
            self.driver = webdriver.Chrome(options, Service(DRIVER))

    def sign_in(self, lab, token="token"):
        self.driver.get("about:blank")
        self.driver.get(f"{lab.url}/#token={lab.state.read_token(token)}")
        self.shows("Cores")

    def go(self, route):
        self.script("location.hash = arguments[0]", route)

    def script(self, source, *arguments):
        return self.driver.execute_script(source, *arguments)

    def texts(self, selector):
        return self.script(
            "return [...document.querySelectorAll(arguments[0])].map((each) => each.innerText.trim())",
            selector,
        )

    def shows(self, text, selector="body"):
        try:
            until(lambda: any(text in each for each in self.texts(selector)))
        except AssertionError:
            raise AssertionError(f"{text!r} is not in {self.texts(selector)}; {self.errors()}") from None

    def element(self, selector):
        return until(lambda: self.driver.find_elements(By.CSS_SELECTOR, selector))[0]

    def click(self, selector, label=""):
        def clicked():
            try:
                found = self.driver.find_elements(By.CSS_SELECTOR, selector)
                return any(each.click() is None for each in found if each.text.startswith(label))
            except StaleElementReferenceException:  # The page has just been refreshed.
                return False

        until(clicked)

    def traces(self, chart):
        """What Plotly has drawn in a chart, by the name of each line."""
        source = """
            const plot = document.querySelector(`[data-chart="${arguments[0]}"] .plot`);
            return plot?.querySelector(".scatterlayer path") && plot.data;
        """
        return {trace.get("name", "band"): trace for trace in until(lambda: self.script(source, chart))}

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def errors(self):
        """What scripts have thrown, and what the content policy has blocked, since the last call."""
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["source"] != "network"]
