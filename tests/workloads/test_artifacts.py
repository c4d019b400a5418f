import hogwild
from hogwild.workloads.artifacts import note_holdout


def test_a_holdout_that_is_not_the_runs_own_is_warned_of(caplog):
    task = hogwild.Task()
    note_holdout(task, 100, 0.1, 0)
    note_holdout(task, 100, 0.1, 0)
    assert not caplog.records
    note_holdout(task, 101, 0.1, 0)
    assert "samples 100" in caplog.text
    assert "samples 101" in caplog.text
