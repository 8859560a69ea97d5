import gc

import pytest
import torch

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """A run's start searches the heap, as each collection does. Neither need walk all of torch."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)
