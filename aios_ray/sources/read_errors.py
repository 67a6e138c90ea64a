"""The limits on input, and the error that stops a job however few samples it concerns."""

import json
import shlex

MAX_RECORD_BYTES = 64 << 20
MAX_NESTING = 100
MAX_EXPANSION = 200
"""How many times its size a compressed file may hold, once that is more than `FREE_EXPANSION_BYTES`."""
FREE_EXPANSION_BYTES = 256 << 20


class ReadError(Exception):
    """A problem in a file that stops the job, where a `Bad` sample would only be counted.

    It is raised by code that does not know the file's name. `formats.locating_errors` turns it into an
    `AiosError` that names the file and the place.
    """

    def __init__(self, problem: str, place: int | None = None, unit: str | None = None) -> None:
        super().__init__(problem)
        self.problem, self.place, self.unit = problem, place, unit


def too_large(place: int, unit: str | None = None) -> ReadError:
    limit = f"{MAX_RECORD_BYTES >> 20} MiB"
    problem = f"a sample is larger than the limit of {limit}. Split it, or remove it."
    if place == 1:
        problem += f' Or is it JSON that wraps its records, as in {{"data": [...]}}? {unwrap_advice("data")}'
    return ReadError(problem, place, unit)


def unwrap_advice(key: str) -> str:
    """Return the advice for a JSON object that holds the list of records under `key`."""
    program = shlex.quote(f".[{json.dumps(key[:200], ensure_ascii=False)}][]")
    return f"Put them in a file of their own, and read that: jq -c {program} FILE > records.jsonl"


def too_deep(place: int | None = None) -> ReadError:
    return ReadError(f"a record is nested deeper than the limit of {MAX_NESTING} levels. Remove it.", place)


def check_expansion(stored_bytes: int, expanded_bytes: int) -> None:
    if expanded_bytes > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * stored_bytes):
        raise ReadError(
            f"it decompresses to more than {FREE_EXPANSION_BYTES >> 20} MiB and {MAX_EXPANSION} times its "
            "size, which is the limit. If it is real data, decompress it first."
        )
