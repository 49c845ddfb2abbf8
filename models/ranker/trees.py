"""Gradient-boosted trees, trained with a softmax loss over each query's candidates."""

import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from scipy.special import log_softmax, softmax

from bench.errors import BenchError
from bench.metadata import EpochMetrics
from bench.model import RunContext

from .candidates import CandidateRows

TREES_PER_ROUND = 25
"""The number of trees that are added between two validations."""
LIGHTGBM_PARAMETERS = {
    "objective": "none",
    "extra_trees": True,
    "feature_fraction": 0.3,
    "lambda_l2": 20,
    "min_data_in_leaf": 30,
    "max_bin": 63,
    "bin_construct_sample_cnt": 30_000,
    "feature_pre_filter": False,
    "num_threads": 1,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}


def load_lightgbm() -> ModuleType:
    """Import and return `lightgbm`.

    The import is deferred, because planning imports every model and LightGBM's wheels require the system's OpenMP.
    """
    try:
        import lightgbm
    except OSError as error:
        raise BenchError(
            f"ranker requires LightGBM, which could not be loaded: {str(error).strip().splitlines()[0]} "
            "Install OpenMP with `brew install libomp` on macOS, or `apt-get install libgomp1` on Debian or Ubuntu."
        ) from None
    return lightgbm


class BoostedTrees:
    """A LightGBM ensemble that adds a residual to each candidate's base score."""

    def fit_booster(
        self,
        train_rows: CandidateRows,
        valid_rows: CandidateRows,
        settings: Any,
        context: RunContext,
        compute_metric: Callable[[np.ndarray], float],
    ) -> list[EpochMetrics]:
        """Train the trees, retain them up to the best validation round, and return the metrics of every round.

        `compute_metric` maps the scores of `valid_rows`, `[queries, candidates]`, to the value to maximize. Afterwards,
        `converged` is true if early stopping, with `settings.patience` rounds, ended the training.
        """
        lightgbm, start_time, is_label = load_lightgbm(), time.perf_counter(), train_rows["is_label"]
        overrides = {"learning_rate": settings.tree_learning_rate, "num_leaves": settings.leaves, "seed": context.seed}
        booster = lightgbm.Booster(
            LIGHTGBM_PARAMETERS | overrides,
            lightgbm.Dataset(_flatten_features(train_rows), params=LIGHTGBM_PARAMETERS | overrides),
        )
        label_counts, train_scores = is_label.sum(1, keepdims=True, dtype=np.float32), train_rows["base"]

        def compute_derivatives(residuals: np.ndarray, _: object) -> tuple[np.ndarray, np.ndarray]:
            """Return the gradient and the Hessian diagonal of the softmax loss, each `[queries * candidates]`."""
            nonlocal train_scores
            train_scores = train_rows["base"] + residuals.reshape(is_label.shape).astype(np.float32)
            probabilities = softmax(train_scores, axis=1)
            return (
                (label_counts * probabilities - is_label).ravel(),
                (label_counts * probabilities * (1 - probabilities)).ravel(),
            )

        curve: list[EpochMetrics] = []
        tree_count, valid_scores, self.converged = 0, valid_rows["base"], False
        while not self.converged and not 0 < settings.trees <= tree_count:
            context.progress("trees", tree_count / (settings.trees or tree_count + TREES_PER_ROUND * settings.patience))
            start_iteration, round_size = (
                booster.current_iteration(),
                min(TREES_PER_ROUND, settings.trees - tree_count) if settings.trees else TREES_PER_ROUND,
            )
            for _ in range(round_size):
                booster.update(fobj=compute_derivatives)
            tree_count, valid_scores = (
                tree_count + round_size,
                valid_scores + _predict_residuals(booster, valid_rows, start_iteration),
            )
            round_metrics = EpochMetrics(
                stage="topic",
                epoch=len(curve) + 1,
                steps=booster.current_iteration(),
                examples=booster.current_iteration() * len(is_label),
                loss=round(float(-log_softmax(train_scores, axis=1)[is_label].mean()), 5),
                score=round(compute_metric(valid_scores), 6),
                seconds=round(time.perf_counter() - start_time, 2),
            )
            curve.append(round_metrics)
            context.log(round_metrics)
            best_round = max(curve, key=lambda metrics: metrics.score)
            self.converged = round_metrics.epoch - best_round.epoch >= settings.patience
        self.booster = lightgbm.Booster(model_str=booster.model_to_string(best_round.steps))
        return curve

    def __call__(self, rows: CandidateRows) -> np.ndarray:
        """Return the base scores of `rows` plus the predicted residuals, of shape `[queries, candidates]`."""
        return rows["base"] + _predict_residuals(self.booster, rows)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state with the booster as a string, so that unpickling imports LightGBM via `load_lightgbm`."""
        return vars(self) | {"booster": self.booster.model_to_string()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, booster=load_lightgbm().Booster(model_str=state["booster"]))


def _predict_residuals(booster: Any, rows: CandidateRows, start_iteration: int = 0) -> np.ndarray:
    """Return the summed output of the trees from `start_iteration` onwards, of shape `[queries, candidates]`."""
    return np.reshape(
        booster.predict(_flatten_features(rows), start_iteration=start_iteration, num_threads=1), rows["base"].shape
    )


def _flatten_features(rows: CandidateRows) -> np.ndarray:
    """Return the features of `rows` with shape `[queries * candidates, features]`."""
    return rows["features"].reshape(-1, rows["features"].shape[-1])
