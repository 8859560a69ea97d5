"""What the stand-in has done, and which line of the library asked for it."""

import contextlib
import sys
from pathlib import Path

import accumctx

PACKAGE = str(Path(accumctx.__file__).parent)


class Log:
    """Events such as "read at _core/window.py:80", kept only while somebody is listening."""

    def __init__(self):
        self.listeners = {}

    def add(self, what):
        for events in self.listeners.values():
            events.append(f"{what} at {caller()}")

    @contextlib.contextmanager
    def listen(self):
        events = []
        self.listeners[id(events)] = events
        try:
            yield events
        finally:
            del self.listeners[id(events)]


def caller():
    """The library's innermost line on this thread's stack, or "loop" if there is none."""
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename[len(PACKAGE) + 1 :]}:{frame.f_lineno}" if frame else "loop"


WAITS = Log()  # on CUDA, each of these would make the host wait for the stream
KERNELS = Log()
