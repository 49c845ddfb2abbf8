"""Runs `ModelSuite` for every built-in model on the CPU, and also on the GPU if CUDA is available."""

import pytest
import torch

from bench.registry import scan_builtin_entries
from bench.testing import ModelFixture, ModelSuite
from tests.models.mock_server import run_mock_server


class BuiltinModelSuite(ModelSuite):
    @pytest.mark.slow
    def test_generator_overfits_twenty_examples(self, fixture):
        """In the default tests, `test_first_steps` detects any change to a built-in generator's training."""
        super().test_generator_overfits_twenty_examples(fixture)


class APIModelSuite(BuiltinModelSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def fixture(cls):
        with run_mock_server() as server:
            yield ModelFixture(cls.model, cls.device, server.settings)


def build_suite_class(entry, device):
    def setup_class(cls):
        cls.model = entry.load_class()

    markers = [pytest.mark.gpu] if device == "cuda" else []
    base_class = APIModelSuite if entry.name == "llm-api" else BuiltinModelSuite
    return type("Suite", (base_class,), {"setup_class": setup_class, "device": device, "pytestmark": markers})


for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
    for name, entry in scan_builtin_entries("models").items():
        globals()[f"Test_{name}_{device}"] = build_suite_class(entry, device)
