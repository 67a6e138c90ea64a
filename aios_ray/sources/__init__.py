"""From a source to its pieces, and from a piece to its samples."""

from aios_ray.sources.blocks.origin import locate, trace
from aios_ray.sources.listing import list_pieces
from aios_ray.sources.pieces import Part, Piece
from aios_ray.sources.reader import PieceReader, read_records, reader_options

__all__ = ["Part", "Piece", "PieceReader", "list_pieces", "locate", "read_records", "reader_options", "trace"]
