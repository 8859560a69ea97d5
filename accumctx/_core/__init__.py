"""The facts of a run: which batch this is, what its window has gathered, and when weights move.

It imports no guard. It tells an `Observer` what is happening, and reads nothing back.
"""
