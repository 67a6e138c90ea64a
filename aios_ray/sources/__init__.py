"""From a source to its pieces, and from a piece to its samples."""

from aios_ray.sources.listing import list_pieces
from aios_ray.sources.pieces import Part, Piece
from aios_ray.sources.reader import PieceReader, read_records, reader_options

__all__ = ["Part", "Piece", "PieceReader", "list_pieces", "read_records", "reader_options"]
