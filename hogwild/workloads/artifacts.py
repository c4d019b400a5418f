"""Versioned JSON among the artifacts that a built-in task keeps with its run."""

import json
import logging
from typing import Any

import hogwild

FORMAT = 1

logger = logging.getLogger(__name__)


def recall(task: hogwild.Task, name: str) -> dict[str, Any]:
    """What the run kept when it began. Empty in a new run."""
    if name not in task.context.artifacts:
        return {}
    try:
        content = json.loads(task.context.artifacts[name])
        newer = content["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise hogwild.InputError(f"The run's artifacts/{name} is damaged. Restore it from a copy.") from None
    if newer:
        raise hogwild.InputError(
            f"The run's artifacts/{name} has format {content['format']}. Upgrade hogwild."
        )
    return dict(content)


def keep(task: hogwild.Task, name: str, **content: Any) -> None:
    task.context.artifacts[name] = json.dumps({"format": FORMAT} | content).encode()


def note_holdout(task: hogwild.Task, samples: int, share: float, seed: int) -> None:
    """A held-out share is drawn anew each time, and is the run's own only if it is drawn from the same."""
    drawn = {"samples": samples, "share": share, "seed": seed}
    first = recall(task, "holdout.json").get("drawn", drawn)
    if first != drawn:
        logger.warning(
            "The weights were trained with another hold-out (%s; now %s). If this is the same data with "
            "changes, the held-out split includes samples that were trained on, and its scores are too good.",
            *(", ".join(f"{key} {value}" for key, value in each.items()) for each in (first, drawn)),
        )
    keep(task, "holdout.json", drawn=drawn)
