"""A short, seeded soak. How fast the server answers is the benchmark's to judge."""

import pytest

from benchmarks.soak import history, kills, leaks
from benchmarks.soak.command import PARTS
from benchmarks.soak.server import Server


@pytest.fixture
def server():
    with Server() as made:
        yield made


def test_kills_lose_and_double_nothing_and_the_tally_would_show_it(server):
    row = kills.measure(server, jobs=24, kills=3, seed=0)
    assert (row["jobs"], row["kills"], PARTS["kills"](row)[0][2]) == (24, 3, True)
    (server.folder / "ended").write_text("\n".join(map(str, range(1, 24))))
    with (server.folder / "started").open("a") as file:
        file.write("5\n")
    tally = kills.tally(server, {number: number + 1 for number in range(24)})
    assert (tally["lost"], tally["doubled"], PARTS["kills"](row | tally)[0][2]) == (1, 1, False)


def test_jobs_and_requests_leave_no_descriptor_open(server):
    samples = leaks.measure(server, jobs=12)["samples"]
    assert samples[-1]["jobs"] == 12
    assert samples[-1]["fds"] < samples[0]["fds"] + 5  # A round of the scheduler may be under way.


def test_the_history_is_there_to_be_asked_about(server, monkeypatch):
    monkeypatch.setattr(history, "REQUESTS", 1)
    monkeypatch.setattr(history, "COMMANDS", 0)
    history.measure(server, jobs=120, records=2000)
    assert server.counts()["finished"] == 120
    train, evaluation = server.client.get("/charts", jobs=1)["charts"][0]["lines"]
    assert (train["x"][-1] > 200_000, evaluation["x"]) == (True, [100_000, 200_000])
