"""`--column`, with which `hogwild prepare` is told the columns of a table."""

from collections.abc import Sequence

import click


def _parse(context: click.Context, option: click.Parameter, pairs: Sequence[str]) -> dict[str, str | int]:
    columns: dict[str, str | int] = {}
    for pair in pairs:
        what, _, name = pair.partition("=")
        if not what or not name:
            raise click.BadParameter(f"{pair!r} is not WHAT=NAME. Give what is read, then its column.")
        columns[what] = int(name) if name.isdecimal() else name
    return columns


column_option = click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="WHAT=NAME",
    callback=_parse,
    help="A column that has an unusual name: that name, or its number from 1.",
)
