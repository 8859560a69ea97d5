import functools
import inspect

import pytest
import torch

pytest.register_assert_rewrite("tests.support")

from tests.support.seam import assert_guards_only_look  # noqa: E402


@pytest.fixture(autouse=True)
def _seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.get_closest_marker("also_without_guards") is None:
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    assert_guards_only_look(functools.partial(pyfuncitem.obj, **arguments))
    return True
