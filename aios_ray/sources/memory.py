"""What this machine remembers about files, so that listing them again reads nothing."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from aios_ray import folders
from aios_ray.errors import AiosError


class Recall:
    """One answer per subject, good for one version of it."""

    def __init__(self, database: sqlite3.Connection | None) -> None:
        self.learned: list[tuple[str, str, str]] = []
        self._database = database

    def __call__(self, subject: str, version: str, work_out: Callable[[], str]) -> str:
        answer = self.known(subject, version)
        if answer is None:
            answer = work_out()
            self.learn(subject, version, answer)
        return answer

    def known(self, subject: str, version: str) -> str | None:
        if self._database:
            with suppress(sqlite3.Error):
                query = "SELECT answer FROM answers WHERE subject = ? AND version = ?"
                # Escaped, because a path need not be valid Unicode.
                for (answer,) in self._database.execute(query, (ascii(subject), version)).fetchall():
                    return answer
        return None

    def learn(self, subject: str, version: str, answer: str) -> None:
        self.learned.append((ascii(subject), version, answer))


@contextmanager
def remembering() -> Iterator[Recall]:
    """Every answer can be worked out again, so a memory that is damaged or read-only only costs time."""
    database = None
    with ExitStack() as stack:
        with suppress(AiosError, sqlite3.Error):
            path = folders.scratch("sources") / "answers-1.sqlite"
            database = stack.enter_context(closing(sqlite3.connect(path)))
            database.execute("CREATE TABLE IF NOT EXISTS answers (subject PRIMARY KEY, version, answer)")
        recall = Recall(database)
        try:
            yield recall
        finally:
            if database and recall.learned:
                with suppress(sqlite3.Error), database:
                    database.executemany("REPLACE INTO answers VALUES (?, ?, ?)", recall.learned)
