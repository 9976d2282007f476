import pytest
import torch

import ranks

torch.set_num_threads(1)


def pytest_collection_finish(session):
    ranks.preload({item.module.__name__ for item in session.items})


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and this machine has none")
