"""Tables of cases that have names, so that a failure says which case it was."""

import pytest


def by_name(arguments, cases):
    """`pytest.mark.parametrize` over the values of a dict, with its keys as their ids."""
    return pytest.mark.parametrize(arguments, list(cases.values()), ids=list(cases))
