"""The little of pytest that the cases on devices use, so that `make test-gpu` needs only torch.

Their processes use it even where pytest is installed, so `make test` shows when it lacks something.
"""

import contextlib
import os
import sys
import unittest
from unittest import mock


def install():
    sys.modules["pytest"] = sys.modules[__name__]


class Skipped(BaseException):
    def __init__(self, msg):
        self.msg = msg


def skip(reason):
    raise Skipped(reason)


skip.Exception = Skipped


def raises(kind, match=""):
    return unittest.TestCase().assertRaisesRegex(kind, match)


def warns(kind, match=""):
    return unittest.TestCase().assertWarnsRegex(kind, match)


class approx:
    """For a number, or a flat list, tuple or dict of them, with pytest's default tolerances."""

    def __init__(self, wanted, rel=None, abs=None):
        self.wanted = wanted
        self.rel = rel if rel is not None else 1e-6 if abs is None else 0
        self.abs = 1e-12 if abs is None else abs

    def __eq__(self, found):
        wanted = self.wanted
        if isinstance(wanted, dict):
            return found.keys() == wanted.keys() and all(
                self._is_near(found[key], wanted[key]) for key in wanted
            )
        if isinstance(wanted, list | tuple):
            return len(found) == len(wanted) and all(map(self._is_near, found, wanted))
        return self._is_near(found, wanted)

    def _is_near(self, found, wanted):
        return found == wanted or abs(found - wanted) <= max(self.rel * abs(wanted), self.abs)


class MonkeyPatch(contextlib.ExitStack):
    @classmethod
    def context(cls):
        return cls()

    def setattr(self, target, name, value):
        self.enter_context(mock.patch.object(target, name, value))

    def setitem(self, mapping, key, value):
        self.enter_context(mock.patch.dict(mapping, {key: value}))

    def setenv(self, name, value):
        self.setitem(os.environ, name, value)
