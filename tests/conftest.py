import itertools
import os
from contextlib import suppress
from unittest.mock import patch

import fsspec
import pytest
import torch

import ranks
import s3_server
from fsdp_ema._storage import filesystem

torch.set_num_threads(1)
# With more ranks than cores, gloo's threads would preempt their own ranks, and then spin.
with suppress(OSError):  # a sandbox may not allow it
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
patch.object(filesystem, "RETRY_DELAY_SECONDS", 0).start()
_buckets = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def rank_server():
    """As a fixture, it starts while output is captured, and so the ranks' output is too."""
    ranks.start_server()
    yield
    ranks.close_shared()


def pytest_addoption(parser):
    text = "skip a test file that imports a package which is not installed"
    parser.addoption("--skip-missing-packages", action="store_true", help=text)


class _FileOfAnyEnvironment(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except pytest.Collector.CollectError as error:
            missing = error.__cause__
            if not isinstance(missing, ModuleNotFoundError) or "fsdp_ema" in missing.name:
                raise
            pytest.skip(f"{self.name}: {missing.name.partition('.')[0]} is not installed")


def pytest_pycollect_makemodule(module_path, parent):
    if parent.config.getoption("--skip-missing-packages"):
        return _FileOfAnyEnvironment.from_parent(parent, path=module_path)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and this machine has none")


@pytest.fixture(scope="session")
def server(rank_server):
    with s3_server.running() as started:
        yield started


@pytest.fixture
def bucket(server):
    """The URL of a new bucket on loopback. On a forked rank, call `server.configure()` first."""
    server.configure()
    name = f"bucket-{next(_buckets)}"
    fsspec.filesystem("s3").mkdir(name)
    return f"s3://{name}"
