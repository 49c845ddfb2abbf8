import gc
import os

import pytest
from hypothesis import settings

from bench.data.dataset import DataFolder

os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(50_000)  # Each full collection traverses the millions of objects of the imported libraries.
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory, worker_id):
    """Set `BENCH_CACHE` to a temporary directory that all workers share, so that no test accesses the user's cache."""
    base_directory = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BENCH_CACHE", str((base_directory if worker_id == "master" else base_directory.parent) / "cache"))
        yield


@pytest.fixture(scope="session")
def data_directory():
    return DataFolder.find(os.environ["BENCH_DATA"], offline=True)


@pytest.fixture(scope="session")
def samples_directory(data_directory):
    """The `samples` directory next to `BENCH_DATA`, which contains excerpts of published files."""
    directory = data_directory.path.parent / "samples"
    if not directory.is_dir():
        pytest.skip("there is no samples directory next to BENCH_DATA")
    return directory


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_data") and not os.environ.get("BENCH_DATA"):
        pytest.skip("BENCH_DATA is not set")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
