"""A checksum inside the file that it covers, so that damage shows even where no manifest names the file."""

import xxhash

_LABEL = "aios-seal:"
_ZEROS = "0" * 32

PLACEHOLDER = _LABEL + _ZEROS
"""Put this text into a file, after all that comes from users, and `fill_in` fills it in."""


def checksum(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def fill_in(data: bytes) -> bytes:
    """Replace the last `PLACEHOLDER` in `data` with the checksum of `data`."""
    start = data.rindex(PLACEHOLDER.encode()) + len(_LABEL)
    return data[:start] + checksum(data).encode() + data[start + len(_ZEROS) :]


def is_intact(data: bytes) -> bool:
    """Tell whether `data` matches the checksum that `fill_in` wrote into it."""
    start = data.rfind(_LABEL.encode()) + len(_LABEL)
    end = start + len(_ZEROS)
    state = xxhash.xxh3_128(memoryview(data)[:start])
    state.update(_ZEROS.encode())
    state.update(memoryview(data)[end:])
    return state.hexdigest().encode() == data[start:end]
