"""What a loader remembers of one model's chunks from block to block."""

from __future__ import annotations


class ChunkHistory:
    """It changes how much memory and time a block takes, and nothing in the window's arithmetic."""

    def __init__(self) -> None:
        self.size_that_fits: int | None = None  # for chunk_size="auto"; None until memory runs out
        self.forwards_in_last_block = 0  # calls of forward_in_chunks

    def note_too_large(self, rows: int) -> None:
        self.size_that_fits = (rows + 1) // 2

    def note_forwards(self, calls: int) -> None:
        self.forwards_in_last_block = calls
