"""The dashboard and the report, in headless Chromium."""

import pytest

from tests.runs.made_up import append, train_record, write_run
from tests.server.browser import Browser, needs_chromium
from tests.server.lab import TASK, until

pytestmark = [needs_chromium, pytest.mark.timeout(400)]
MARKUP = '<img src=x onerror="window.ran=1"><a href="#/elsewhere">link</a>'


@pytest.fixture(scope="module")
def module_browser():
    browser = Browser()
    yield browser
    browser.driver.quit()


@pytest.fixture
def page(module_browser):
    yield module_browser
    errors = module_browser.errors()
    module_browser.driver.get("about:blank")
    assert errors == []


def test_signing_in_empty_pages_and_a_server_that_goes_away(new_lab, page):
    lab = new_lab()
    lab.install_gpus([1], [])
    lab.start()
    page.driver.get(lab.url)
    page.element("input[type=password]").send_keys("0" * 48 + "\n")
    page.shows("does not know that token")
    page.element("input[type=password]").send_keys(lab.state.read_token("token") + "\n")
    page.shows("No jobs yet")
    page.shows("in use outside the queue, by process 1")
    page.shows("0 of 1 slot taken")
    for route, text in {"/sweeps": "No sweeps yet", "/jobs/7": "no job 7.", "/what": "no such page"}.items():
        page.go(route)
        page.shows(text)
    page.go("/")
    page.shows("No jobs yet")
    lab.kill()
    page.shows("The server does not answer", "[role=alert]")
    page.click("#sign-out")
    assert page.script("return localStorage.getItem('hogwild-token')") is None


def test_a_live_run_is_shown_scaled_paused_resumed_and_cancelled(lab, page):
    lab.add_task()
    (lab.folder / "slow").touch()
    config = f'epochs = 1000\n[task]\nname = "{TASK}"\nslow = "slow"\n'
    submission = lab.submission({"name": "live", "config": config, "workers": 1})
    job_id = lab.client.post("/jobs", submission)["jobs"][0]["id"]
    page.sign_in(lab)
    assert "token" not in page.driver.current_url
    page.shows("1 in this queue")
    page.click("a.name", "live")
    page.shows("training", "td .state")
    drawn_to = page.traces("value/loss")["train"]["x"][-1]
    until(lambda: page.traces("value/loss")["train"]["x"][-1] > drawn_to)
    assert list(page.traces("step_time")) == ["data", "forward and backward", "update"]
    page.shows("a task may print", "pre.log")
    page.shows("task.slow", "td")

    page.click("main button", "Scale")
    page.element("dialog input").clear()
    page.element("dialog input").send_keys("2\n")
    until(lambda: page.texts("td .state").count("training") == 2)
    lab.hold("next", workers=2)
    page.click("main button", "Pause")
    page.shows("paused", "h1 + .state")
    page.click("main button", "Resume")
    page.shows("Waiting: next in line")
    page.click("main button", "Cancel")
    page.click("dialog button", "Keep it")
    assert lab.job(job_id)["state"] == "queued"
    page.click("main button", "Cancel")
    page.click("dialog button", "Cancel the job")
    page.shows("cancelled", "h1 + .state")


def test_the_read_only_token_gets_no_buttons(lab, page):
    lab.hold("watched", resumable=True)
    for token, buttons in (("token", ["Pause", "Cancel"]), ("token-read-only", [])):
        page.sign_in(lab, token)
        page.shows("watched", "a.name")
        assert page.texts(".actions button") == buttons


def test_runs_are_found_compared_and_ranked(lab, page):
    jobs = [
        {"name": f"trial {lr} {seed}", "command": ["true"], "varied": {"lr": lr}}
        | {"run_dir": str(write_run(lab.folder / f"{lr}-{seed}", {"lr": lr, "seed": seed}, 200, lr + seed))}
        for lr in (0.5, 0.25)
        for seed in (1, 2)
    ]
    for job in lab.client.post("/jobs", lab.submission(*jobs, group="rates"))["jobs"]:
        lab.reaches(job["id"], "finished")
    page.sign_in(lab)
    page.element("input[type=search]").send_keys("trial 0.5")
    until(lambda: page.texts("a.name") == ["trial 0.5 2", "trial 0.5 1"])
    for row in (1, 2):
        page.click(f"tbody tr:nth-child({row}) input")
    page.click("#compare")
    band, mean = page.traces("eval/loss/").values()
    assert (mean["y"], band["y"]) == ([2], [pytest.approx(2 + 0.5**0.5, abs=1e-3)])
    page.click("nav a", "Sweeps")
    page.click("a.name", "rates")
    until(lambda: page.texts("td .mono") == ["lr=0.25", "lr=0.5"])
    until(lambda: {"lr=0.25 (2 seeds)", "lr=0.5 (2 seeds)"} <= page.traces("eval/loss/").keys())


def test_whatever_a_job_says_stays_text_in_the_dashboard_and_the_report(lab, page):
    run_dir = write_run(lab.folder / "<i>markup", {"task.note": MARKUP})
    odd = train_record(1010, 1.0, stream=MARKUP, values={MARKUP: 1.0, "loss": 1.0})
    append(run_dir, [odd, {"kind": "event", "step": 1010, "event": "restart", "message": MARKUP}])
    job_id = lab.submit(f"echo '{MARKUP}'", name=MARKUP, run_dir=str(run_dir))
    lab.reaches(job_id, "finished")
    lab.cli("report", run_dir)

    def assert_all_text():
        for selector in ("h3", ".legend span", "td"):
            page.shows(MARKUP, selector)
        page.traces("value/loss")
        page.script("Plotly.Fx.hover(document.querySelector('.plot'), {xval: 1010}, 'xy')")
        until(lambda: "<img" in page.script("return document.querySelector('.hoverlayer').textContent"))
        assert page.script("return [document.querySelector('img, svg a, h1 i'), window.ran]") == [None, None]

    page.sign_in(lab)
    page.click("a.name", MARKUP)
    page.shows(MARKUP, "pre.log")
    assert_all_text()
    page.driver.get((lab.folder / "report.html").as_uri())
    page.shows("<i>markup", "h1")
    assert_all_text()


def test_a_report_of_several_runs_follows_the_theme_and_needs_no_server_extra(new_lab, page):
    lab = new_lab()
    runs = [write_run(lab.folder / f"seed{seed}", {"seed": seed}, level=seed) for seed in (1, 3)]
    for name in ("fastapi", "uvicorn", "httpx", "prometheus_client", "torch"):
        (lab.folder / f"{name}.py").write_text("raise ImportError")  # `python -m` looks here first.
    lab.shell("report", *runs, "--out=both.html")
    page.prefer("light")
    page.driver.get((lab.folder / "both.html").as_uri())
    assert page.traces("eval/loss/")["seed1 (2 seeds)"]["y"][-1] == 2

    def colours():
        plot = page.script("return document.querySelector('.plot').layout.plot_bgcolor")
        return [plot, page.script("return getComputedStyle(document.body).color")]

    light = colours()
    page.prefer("dark")
    until(lambda: not set(colours()) & set(light))
    page.click("#theme")
    assert colours() == light
    page.click("td a", "seed3")
    assert page.traces("value/loss")["evaluation"]["y"][-1] == 3
