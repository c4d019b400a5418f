from click.testing import CliRunner

from benchmarks import parity


def test_seeds_add_up_over_commands_and_other_settings_stay_apart(tmp_path, monkeypatch):
    def train(contender, settings, threads):
        seconds = 6.0 if contender == parity.PLAIN else 1.0 + settings["seed"]
        return {"train_seconds": seconds, "eval": {"auc": settings["lr"] + settings["seed"] / 10}}

    monkeypatch.setattr(parity, "_train", train)
    for flags in ("--lr 0.9", "--lr 0.5 --seeds 2", "--lr 0.5 --seed 2 --seeds 1"):
        done = CliRunner().invoke(parity.main, [*flags.split(), "--out", tmp_path], catch_exceptions=False)
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("| hogwild"))
    cells = [cell.strip() for cell in line.split("|")[2:-1]]
    assert cells == ["0.600 (0.500 to 0.700)", "2.0 (1.0 to 3.0)", "3.00 (2.00 to 6.00)"]
