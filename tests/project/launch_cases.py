"""What test_launch.py launches."""

import threading


def case_before():
    pass


def case_stuck():
    wait_for_ever()


def case_after():
    pass


def wait_for_ever():
    threading.Event().wait()
