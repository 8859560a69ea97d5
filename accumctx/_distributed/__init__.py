"""Several ranks. On one process everything here does nothing.

`ranks` is the collective, `peers` is what a loader agrees with the other ranks, and `replicas` is
what a model does. The adapters for torch's wrappers each keep their own private APIs.
"""
