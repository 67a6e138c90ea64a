"""The stated limits on input, and the faults that stop a job however rare they are."""

import json
import shlex

MAX_RECORD_BYTES = 64 << 20
MAX_NESTING = 100
MAX_EXPANSION = 200
"""How many times its size a compressed file may hold, once that is more than `FREE_EXPANSION_BYTES`."""
FREE_EXPANSION_BYTES = 256 << 20


class Fault(Exception):
    """Raised where the file is not known. `formats.explain` puts the file and the place before `problem`."""

    def __init__(self, problem: str, place: int | None = None, unit: str | None = None) -> None:
        super().__init__(problem)
        self.problem, self.place, self.unit = problem, place, unit


def too_large(place: int, unit: str | None = None) -> Fault:
    limit = f"{MAX_RECORD_BYTES >> 20} MiB"
    problem = f"a sample is larger than the limit of {limit}. Split it, or remove it."
    if place == 1:
        problem += f' Or is it JSON that wraps its records, as in {{"data": [...]}}? {unwrapping("data")}'
    return Fault(problem, place, unit)


def unwrapping(key: str) -> str:
    """The cure for a JSON object that holds the list of records under `key`."""
    program = shlex.quote(f".[{json.dumps(key[:200], ensure_ascii=False)}][]")
    return f"Put them in a file of their own, and read that: jq -c {program} FILE > records.jsonl"


def too_deep(place: int | None = None) -> Fault:
    return Fault(f"a record is nested deeper than the limit of {MAX_NESTING} levels. Remove it.", place)


def check_expansion(stored_bytes: int, expanded_bytes: int) -> None:
    if expanded_bytes > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * stored_bytes):
        raise Fault(
            f"it decompresses to more than {FREE_EXPANSION_BYTES >> 20} MiB and {MAX_EXPANSION} times its "
            "size, which is the limit. If it is real data, decompress it first."
        )
