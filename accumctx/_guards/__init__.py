"""Everything that stops or warns a loop that would train wrongly.

A guard is a plain function, called where it applies. It may raise, after losing the window so that
a loop which catches the error cannot step on it, but it never changes a right loop's numbers.
Each message says what was seen, what it would do to training, and what to type.
"""
