"""A run folder of any length, without training for it."""

import json
import random
from pathlib import Path

from hogwild import config
from hogwild.runs import folder
from hogwild.runs.summary import Result, write_summary

RANKS, STEPS_PER_RECORD = 8, 100


def append_records(run_dir: Path, numbers: range) -> None:
    """Training records with every field that a rank writes, and an evaluation after each thousand."""
    noise = random.Random(numbers.start).random
    with (run_dir / "metrics.jsonl").open("a") as file:
        for number in numbers:
            rank, step, x = number % RANKS, (number + 1) * STEPS_PER_RECORD, noise()
            values = {"loss": x + 1000 / (number + 1000), "accuracy": x}
            record = {"format": 1, "seq": number // RANKS, "time": 1.7e9 + number, "step": step}
            record |= {"epoch": number // 1000}
            if number % 1000 == 999:
                own = {"source": "eval", "kind": "eval", "best": False, "final": False, "eval_s": x}
            else:
                own = {"source": f"train_{rank}", "kind": "train", "rank": rank, "stream": None, "lr": 1e-3}
                own |= {"steps": STEPS_PER_RECORD, "samples": 32 * STEPS_PER_RECORD, "skipped_steps": 0}
                own |= {"grad_norm": x, "samples_per_s": 3000 + x, "staleness": RANKS - x}
                own |= {"data_s": x / 10, "compute_s": x, "update_s": x / 5}
            file.write(json.dumps({**record, **own, "values": values}, separators=(",", ":")) + "\n")


def write_run(run_dir: Path, records: int) -> Path:
    run_dir.mkdir()
    folder.write_config(run_dir, config.validate({"workers": RANKS}))
    write_summary(Result(run_dir, "finished", "max_steps", steps=records * STEPS_PER_RECORD))
    append_records(run_dir, range(records))
    return run_dir
