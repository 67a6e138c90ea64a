"""Environment variables that last only as long as Ray needs them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables`, and afterwards give them their earlier values."""
    with ExitStack() as stack:
        with changes_undone(by=stack):
            os.environ.update(variables)
        yield


@contextmanager
def changes_undone(by: ExitStack) -> Iterator[None]:
    """Note which variables the body changes, and have `by` restore those when it closes."""
    before = dict(os.environ)
    try:
        yield
    finally:
        changed = {name for name, _ in before.items() ^ os.environ.items()}
        by.callback(_restore, {name: before.get(name) for name in changed})


def _restore(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
