"""Versioned JSON among the artifacts that a built-in task keeps with its run."""

import json
from typing import Any

import hogwild

FORMAT = 1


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
