import pytest

from aios_ray.sources import files, pieces
from aios_ray.sources.formats import streams


@pytest.fixture
def no_pause(monkeypatch):
    """For tests that write thousands of files and never change one."""
    monkeypatch.setattr(files, "_wait_for_next_timestamp", lambda status: None)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 200)
    monkeypatch.setattr(streams, "CHUNK_BYTES", 64)
