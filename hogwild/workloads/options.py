"""Checking a built-in task's options against their annotations, however the task is made."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

import hogwild

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]

P = ParamSpec("P")


def checked(init: Callable[P, None]) -> Callable[P, None]:
    """Decorates a task's `__init__`."""

    @functools.wraps(init)
    def check_and_init(*args: P.args, **kwargs: P.kwargs) -> None:
        _, *options = inspect.signature(init).bind(*args, **kwargs).arguments.items()
        for name, value in options:
            kind: Any = init.__annotations__[name]
            try:
                TypeAdapter(kind, config=ConfigDict(strict=True)).validate_python(value)
            except ValidationError as error:
                rule = error.errors()[0]["msg"].partition(" ")[2]
                raise hogwild.InputError(f"task.{name} = {value!r} {rule}.") from None
        init(*args, **kwargs)

    return check_and_init
