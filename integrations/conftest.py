import os

import pytest
import torch

os.environ["HF_HUB_OFFLINE"] = "1"  # every model is built from a config
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True)
def _seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)
