"""`hogwild report`."""

from pathlib import Path

import click

from hogwild.errors import InputError
from hogwild.runs.files import write_atomically


@click.command()
@click.argument("run_dirs", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--out",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    default="report.html",
    help="Default: report.html.",
)
def report(run_dirs: tuple[Path, ...], out: Path) -> None:
    """Write the charts of one or more runs into one HTML file."""
    from hogwild.runs.charts import page

    content = page.report(run_dirs).encode()
    try:
        if out.exists() and not out.is_file():  # Such as /dev/stdout, which must not be replaced.
            out.write_bytes(content)
            return
        if out.exists() and out.stat().st_size and not page.is_report(out):
            raise InputError(f"{out} exists, and is not a report. Give another --out, or delete it.")
        write_atomically(out, content)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Give another --out.") from None
    click.echo(out)
