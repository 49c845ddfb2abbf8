"""Each model's first optimizer steps match the committed baseline, on any processor."""

import pytest

from bench.registry import Registry
from tests.regression.first_steps import TOLERANCE, list_trained_models, load_baseline, measure_first_steps


def find_deviations(model_class):
    """Return the names of the measurements that differ from the baseline's."""
    actual, expected = measure_first_steps(model_class), load_baseline()[model_class.name]
    return [
        name
        for name in sorted(actual | expected)
        if actual.get(name) != pytest.approx(expected.get(name, []), rel=TOLERANCE, abs=TOLERANCE)
    ]


@pytest.mark.parametrize("name", list_trained_models())
def test_first_steps_match_baseline(name):
    assert find_deviations(Registry().load_model_class(name)) == [], (
        "If the change is intended, run ./run_all.sh accept"
    )


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("petd", {"auxiliary": "positive"}), ("sgta", {"shape": False}), ("dkrn", {"learning_rate": 1e-4})],
)
def test_changed_model_deviates_from_baseline(name, overrides):
    base_class = Registry().load_model_class(name)
    modified_class = type("ModifiedModel", (base_class,), {"profiles": {"suite": overrides}})
    assert "topic losses" in find_deviations(modified_class)
