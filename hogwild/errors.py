"""The two ways a run can go wrong, and the help that their messages give."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in the config, the data or the task. Commands print it and exit with status 2."""


class RunFailed(RuntimeError):
    """A run that had started could not go on. Commands print it and exit with status 1."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to a mistyped one, or else all of them."""
    names = sorted(known)
    swapped = [other for other in names if sorted(other.lower()) == sorted(name.lower())]
    if nearest := swapped or difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."


def missing_extra(feature: str, extra: str) -> InputError:
    return InputError(
        f"{feature} needs the '{extra}' extra. In hogwild's source folder, run: pip install '.[{extra}]'"
    )


def format_bytes(size_bytes: float) -> str:
    for unit, scale in (("GB", 2**30), ("MB", 2**20), ("kB", 2**10)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:,.1f} {unit}"
    return f"{size_bytes:.0f} B"
