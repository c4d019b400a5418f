"""`python -m benchmarks [SUBCOMMAND]`. A subcommand is a module here whose `main` is a click command."""

import pkgutil
import signal
import sys
from importlib import import_module

import click

import benchmarks
from hogwild.errors import InputError, RunFailed

DEFAULT = "throughput"


class Modules(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        found = (module.name for module in pkgutil.iter_modules(benchmarks.__path__))
        return sorted(name for name in found if not name.startswith("_"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        return getattr(import_module(f"benchmarks.{cmd_name}"), "main", None)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names):
            args = [DEFAULT, *args]
        return super().parse_args(ctx, args)


@click.group(cls=Modules)
def group() -> None:
    """Measure hogwild beside its peers. Without a command: throughput."""


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that blocks clean up.
    try:
        group.main(prog_name="python -m benchmarks", help_option_names=["-h", "--help"], show_default=True)
    except (InputError, RunFailed) as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
