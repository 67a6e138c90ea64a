"""Our errors, as the built-in types that open-instruct's callers catch."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from aios_ray.errors import UsageError


class WrongCall(UsageError, ValueError):
    pass


class NotSupported(WrongCall, NotImplementedError):
    pass


@contextmanager
def as_value_errors() -> Iterator[None]:
    """Raise usage and validation errors as `WrongCall`, which is a `ValueError`."""
    try:
        yield
    except WrongCall:
        raise
    except UsageError as error:
        raise WrongCall(str(error)) from None
    except ValidationError as error:
        problem = error.errors()[0]
        name = next((part for part in reversed(problem["loc"]) if isinstance(part, str)), error.title)
        raise WrongCall(f"{name}: {problem['msg'].removeprefix('Value error, ')}.") from None
