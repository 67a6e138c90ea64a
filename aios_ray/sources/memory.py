"""What this machine remembers about files, so that listing them again reads nothing."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from aios_ray import folders

Recall = Callable[[str, str, Callable[[], str]], str]
"""`recall(subject, version, work_out)` calls `work_out` unless the answer for that version is known."""


@contextmanager
def remembering() -> Iterator[Recall]:
    """Every answer can be worked out again, so a memory that is damaged or read-only only costs time."""
    learned: list[tuple[str, str, str]] = []
    database = None

    def recall(subject: str, version: str, work_out: Callable[[], str]) -> str:
        subject = ascii(subject)  # A path need not be valid Unicode.
        if database:
            with suppress(sqlite3.Error):
                query = "SELECT answer FROM answers WHERE subject = ? AND version = ?"
                for (known,) in database.execute(query, (subject, version)).fetchall():
                    return known
        answer = work_out()
        learned.append((subject, version, answer))
        return answer

    with ExitStack() as stack:
        with suppress(OSError, sqlite3.Error):
            path = folders.scratch("sources") / "answers-1.sqlite"
            database = stack.enter_context(closing(sqlite3.connect(path)))
            database.execute("CREATE TABLE IF NOT EXISTS answers (subject PRIMARY KEY, version, answer)")
        try:
            yield recall
        finally:
            if database and learned:
                with suppress(sqlite3.Error), database:
                    database.executemany("REPLACE INTO answers VALUES (?, ?, ?)", learned)
