"""Running `hogwild` in this process."""

from click.testing import CliRunner

from hogwild.cli.main import hogwild


def command(*arguments):
    """What it prints to standard output. An InputError passes through."""
    done = CliRunner().invoke(hogwild, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout
