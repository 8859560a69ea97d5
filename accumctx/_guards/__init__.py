"""Everything that stops or warns a loop that would train wrongly, apart from the arithmetic.

Each message says what was seen, what it would do to training, and what to type.
"""
