"""From a sample's place in a shard to the file and line that the user knows."""

from collections.abc import Iterable, Mapping, Sequence

from aios_ray.cache.format.manifest import FileEntry, ShardEntry
from aios_ray.cache.mixing.shard_stats import SampleLocation
from aios_ray.sources import Part, Piece, locate, trace
from aios_ray.sources.names import storable


def parts_by_name(pieces: Iterable[Piece]) -> dict[str, Part]:
    """The files that are at hand. A file that was renamed since is found by its identity."""
    parts = [part for piece in pieces for part in piece.parts]
    return {part.identity: part for part in parts} | {storable(part.name): part for part in parts}


def describe(
    files: Sequence[FileEntry], shard: ShardEntry, spot: SampleLocation, parts: Mapping[str, Part] | None
) -> str:
    position, before = shard.parts[spot.part]
    file, place = files[position], before + spot.place
    for part in (parts or {}).get(file.name), (parts or {}).get(file.identity):
        if part and part.identity == file.identity:
            return storable(locate(part, place))
    return trace(file.name, file.identity, place) or f"{file.name}, {file.unit} {place}"
