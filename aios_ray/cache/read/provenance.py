"""Provenance: from a sample's location in a shard to the file and line that the user knows."""

from collections.abc import Iterable, Mapping, Sequence

from aios_ray.cache.format.manifest import FileEntry, ShardEntry
from aios_ray.cache.mixing.shard_stats import SampleLocation
from aios_ray.sources import Part, Piece, locate, trace
from aios_ray.sources.names import storable


def parts_by_name(pieces: Iterable[Piece]) -> dict[str, Part]:
    """Index the pieces' parts by name, and by identity, which finds a file that was renamed since."""
    parts = [part for piece in pieces for part in piece.parts]
    return {part.identity: part for part in parts} | {storable(part.name): part for part in parts}


def describe_location(
    files: Sequence[FileEntry], shard: ShardEntry, location: SampleLocation, parts: Mapping[str, Part] | None
) -> str:
    """Return a sample's file and line, such as `chat.jsonl, line 7`. `parts` gives today's file names."""
    file_number, before = shard.parts[location.part]
    file, position = files[file_number], before + location.position
    for part in (parts or {}).get(file.name), (parts or {}).get(file.identity):
        if part and part.identity == file.identity:
            return storable(locate(part, position))
    return trace(file.name, file.identity, position) or f"{file.name}, {file.unit} {position}"
