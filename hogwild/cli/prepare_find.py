"""`hogwild prepare find`."""

import shlex
from pathlib import Path

import click

from hogwild.studies.mdl.find import FAMILIES, write_tasks


@click.command()
@click.argument("out", type=click.Path(file_okay=False, path_type=Path), default="tasks")
@click.option(
    "--family", "names", multiple=True, type=click.Choice(list(FAMILIES)), help="Default: all four."
)
@click.option("--size", "sizes", multiple=True, type=int, help="A length, depth or count. Default: FIND's.")
def find(out: Path, names: tuple[str, ...], sizes: tuple[int, ...]) -> None:
    """Generate FIND's tasks and their rules in OUT (default: tasks), for hogwild mdl."""
    for folder in write_tasks(out, names, sizes):
        block_size = FAMILIES[folder.parent.name].block_size
        click.echo(f"--rules {shlex.quote(str(folder))} --block-size {block_size}")
    click.echo("Give one of those lines to: hogwild mdl configs/mdl-transformer.toml", err=True)
