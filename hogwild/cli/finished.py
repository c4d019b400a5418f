"""`hogwild eval`, `predict` and `export`: using the weights of a run."""

import csv
import io
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TextIO

import click

from hogwild.cli.launch import set_option, settings_from, task_option
from hogwild.errors import InputError
from hogwild.runs.files import new_file, strict
from hogwild.workloads import TASKS

if TYPE_CHECKING:
    from hogwild.launch.finished import Reopened

run_argument = click.argument("run_dir", metavar="RUN", type=click.Path(path_type=Path))
which_option = click.option(
    "--which", type=click.Choice(["last", "best"]), default="last", show_default=True, help="The checkpoint."
)
_OPTIONS = [
    run_argument,
    which_option,
    task_option,
    click.option("--gpus", metavar="0", help="The GPU to use. Default: the CPU."),
    click.option("--batch-size", type=int, help="Samples per batch. Default: as in the run's evaluations."),
    set_option,
]


def _run_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@contextmanager
def _reopened(run_dir: Path, which: str, batch_size: int | None, **flags: Any) -> Iterator["Reopened"]:
    from hogwild.launch.display import messages
    from hogwild.launch.imports import uncollected

    with uncollected():
        from hogwild.launch.finished import reopen

    flags["eval.batch_size"] = batch_size
    given = settings_from(**flags)
    # Whatever the task prints, stdout carries only the result.
    with redirect_stdout(sys.stderr), messages(quiet=False), reopen(run_dir, which, given, TASKS) as run:
        yield run


@click.command("eval")
@_run_options
def evaluate(**arguments: Any) -> None:
    """Score a run's weights on its task's val_data, and print the scores as JSON."""
    with _reopened(**arguments) as run:
        scores = run.score()
    click.echo(json.dumps(strict(scores)))


@click.command()
@_run_options
@click.option("--out", type=click.Path(path_type=Path), help="A new .jsonl or .csv file. Default: stdout.")
def predict(out: Path | None, **arguments: Any) -> None:
    """Write a run's predictions for its task's val_data, one line per sample."""
    if out is None:
        stdout = sys.stdout
        if isinstance(stdout, io.TextIOWrapper):
            stdout.reconfigure(encoding="utf-8")  # JSON is, whatever the locale says.
        with _reopened(**arguments) as run:
            _write_lines(run.predictions(), stdout)
        return
    write = _write_csv if out.suffix.lower() == ".csv" else _write_lines
    with (
        new_file(out.absolute()) as partial,
        partial.open("w", encoding="utf-8", newline="") as file,
        _reopened(**arguments) as run,
    ):
        write(run.predictions(), file)


def _json(value: Any) -> str:
    try:
        return json.dumps(strict(value), ensure_ascii=False)
    except TypeError as error:
        raise InputError(f"predict() must return numbers, strings, lists or tensors: {error}.") from None


def _write_lines(rows: Iterable[dict[str, Any]], file: TextIO) -> None:
    for row in rows:
        file.write(_json(row) + "\n")


def _write_csv(rows: Iterable[dict[str, Any]], file: TextIO) -> None:
    table = [{key: _json(v) if isinstance(v, list | dict) else v for key, v in row.items()} for row in rows]
    writer = csv.DictWriter(
        file, list(dict.fromkeys(key for row in table for key in row)), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(table)


@click.command()
@run_argument
@click.argument("file", type=click.Path(path_type=Path))
@which_option
def export(run_dir: Path, file: Path, which: Literal["last", "best"]) -> None:
    """Write a run's weights as a plain state dict: safetensors if FILE is so named, or else torch's."""
    from hogwild.launch.imports import uncollected

    with uncollected():
        from hogwild.runs import weights

    weights.export(weights.load_state_dict(run_dir, which), file)
