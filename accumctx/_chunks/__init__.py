"""Cutting one batch that does not fit into chunks, for the three methods of `MicroBatch`."""
