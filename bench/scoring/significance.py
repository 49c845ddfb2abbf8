"""A paired t-test and confidence intervals with two variance components: test dialogues and training seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize.elementwise import find_root
from scipy.special import stdtr, stdtridf, stdtrit

SIGNIFICANCE_LEVEL = 0.05
MIN_P_VALUE = 1e-15
DECIMALS = 12
"""The number of decimals in a mean. Further digits are floating-point summation error, which depends on the CPU."""


@dataclass(frozen=True, eq=False)
class Sample:
    """One model's results on one metric."""

    metric_values: np.ndarray
    """The metric value of each seed, of shape `[seeds]`."""
    residuals: np.ndarray
    """Each dialogue's contribution to the mean's error, of shape `[dialogues]`. Empty for a corpus-level metric."""
    deterministic: bool
    """Whether the model's results are independent of the seed."""
    is_stale: bool = False
    """Whether the current code or inputs may give other results, in which case the sample is not tested."""

    @classmethod
    def from_sums(cls, sums: np.ndarray, weights: np.ndarray, deterministic: bool = False) -> Self:
        """Return the sample of the ratio Σ`sums` / Σ`weights`. Both arrays have shape `[seeds, dialogues]`."""
        total_weights = weights.sum(axis=1, keepdims=True)
        ratios = sums.sum(axis=1, keepdims=True) / total_weights
        return cls(ratios[:, 0], ((sums - ratios * weights) / total_weights).mean(axis=0), deterministic)

    @classmethod
    def from_totals(cls, metric_values: Sequence[float], deterministic: bool = False) -> Self:
        """Return the sample of a corpus-level metric, which has one of `metric_values` for each seed."""
        return cls(np.array(metric_values, dtype=float), np.empty(0), deterministic)

    @property
    def mean(self) -> float:
        return round(float(self.metric_values.sum()) / len(self.metric_values), DECIMALS)

    @property
    def seed_noise_is_known(self) -> bool:
        return self.deterministic or len(self.metric_values) > 1

    @property
    def is_testable(self) -> bool:
        return self.seed_noise_is_known and not self.is_stale

    @property
    def seed_noise(self) -> tuple[float, int]:
        """The variance of the mean that is due to the seeds, and its degrees of freedom."""
        seed_count = len(self.metric_values)
        return (
            (0.0, 0)
            if self.deterministic or seed_count < 2
            else (float(self.metric_values.var(ddof=1)) / seed_count, seed_count - 1)
        )

    def compute_interval(self) -> tuple[float, float]:
        """Return the bounds of the mean's 95% confidence interval.

        With one seed, only the dialogue variance is included. If neither variance can be estimated, both are NaN.
        """
        variances, degrees_of_freedom = _stack_variance_components(
            [[estimate_dialogue_noise(self.residuals), self.seed_noise]]
        )
        if not degrees_of_freedom.any():
            return np.nan, np.nan
        margin = float(
            (
                _compute_critical_values(SIGNIFICANCE_LEVEL, *variances, *degrees_of_freedom)
                * np.sqrt(variances.sum(axis=0))
            )[0]
        )
        return self.mean - margin, self.mean + margin


@dataclass(frozen=True, slots=True)
class Comparison:
    """The result of one paired test. If no test is possible, every field except `difference` is NaN."""

    difference: float
    """The first model's mean minus the second model's mean."""
    margin: float
    """The half-width of the difference's 95% confidence interval."""
    t: float
    df: float
    """The degrees of freedom at which an ordinary t-test has the same 5% critical value."""
    p: float
    p_holm: float
    """The p-value after Holm's correction."""
    p_seeds: float
    """The p-value of Student's t-test over the seeds alone."""

    @property
    def significant(self) -> bool:
        return self.p_holm < SIGNIFICANCE_LEVEL


def compare_samples(pairs: Sequence[tuple[Sample, Sample]]) -> list[Comparison]:
    """Return the paired test of each of `pairs`, whose two samples must cover the same dialogues.

    All `pairs` form one family for Holm's correction.
    """
    if not pairs:
        return []
    means, seed_noises = {}, {}
    for sample in {sample for pair in pairs for sample in pair}:
        means[sample], seed_noises[sample] = sample.mean, sample.seed_noise
    differences = np.array([means[first] - means[second] for first, second in pairs])
    # With equal weights, the residuals differ by (x_i - D w_i) / Σw.
    variances, degrees_of_freedom = _stack_variance_components(
        [
            [estimate_dialogue_noise(first.residuals - second.residuals), seed_noises[first], seed_noises[second]]
            for first, second in pairs
        ]
    )
    standard_errors = np.sqrt(variances.sum(axis=0))
    has_seed_variance = np.array([first.is_testable and second.is_testable for first, second in pairs])
    is_testable = has_seed_variance & ((degrees_of_freedom[0] > 0) | (standard_errors > 0))
    t = np.where(is_testable, _divide_arrays(differences, standard_errors), np.nan)
    critical_values = np.where(
        is_testable, _compute_critical_values(SIGNIFICANCE_LEVEL, *variances, *degrees_of_freedom), np.nan
    )
    p = _compute_cochran_cox_p_values(np.abs(t), variances, degrees_of_freedom)
    p_seeds = np.where(
        has_seed_variance, _compute_seed_p_values(differences, variances[1:], degrees_of_freedom[1:]), np.nan
    )
    df = np.where(
        standard_errors > 0,
        stdtridf(1 - SIGNIFICANCE_LEVEL / 2, critical_values),
        np.where(is_testable, degrees_of_freedom[0], np.nan),
    )
    columns = np.array([differences, critical_values * standard_errors, t, df, p, apply_holm_correction(p), p_seeds])
    return [Comparison(*values) for values in columns.T.tolist()]


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Return the Holm-adjusted `p_values`, of shape `[tests]`. NaN denotes a skipped test, which is not counted."""
    # statsmodels' implementation runs the garbage collector on every call, which takes longer than all the tests.
    order = np.argsort(p_values)[: np.count_nonzero(~np.isnan(p_values))]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.minimum(np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)), 1)
    return adjusted


def estimate_dialogue_noise(residuals: np.ndarray) -> tuple[float, int]:
    """Return the variance of a mean that is due to the sampling of test dialogues, and its degrees of freedom."""
    dialogue_count = len(residuals)
    return (
        (dialogue_count / (dialogue_count - 1) * float(np.square(residuals).sum()), dialogue_count - 1)
        if dialogue_count > 1
        else (0.0, 0)
    )


def _stack_variance_components(components: list[list[tuple[float, int]]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the variances and the degrees of freedom, each of shape `[components, tests]`.

    `components` has a list of `(variance, degrees of freedom)` for each test. Variances at the level of rounding error
    become 0.
    """
    variances, degrees_of_freedom = np.array(components, dtype=float).T
    return np.where(variances < 100.0**-DECIMALS, 0, variances), degrees_of_freedom


def _divide_arrays(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Return the elementwise quotient, which is 0 where `numerators` is 0, without division-by-zero warnings."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(numerators == 0, 0, numerators / denominators)


def _compute_critical_values(level: float | np.ndarray, *components: np.ndarray) -> np.ndarray:
    """Return the Cochran-Cox critical value at `level`: the variance-weighted mean of each component's critical t.

    `components` is the variance arrays followed by the degrees-of-freedom arrays. Each of them, and the result, has
    shape `[tests]`.
    """
    variances, degrees_of_freedom = np.split(np.array(components), 2)
    weighted_sum = (variances * -stdtrit(np.maximum(degrees_of_freedom, 1), level / 2)).sum(axis=0)
    return _divide_arrays(weighted_sum, variances.sum(axis=0))


def _compute_cochran_cox_p_values(t: np.ndarray, variances: np.ndarray, degrees_of_freedom: np.ndarray) -> np.ndarray:
    """Return the p-values, of shape `[tests]`: the significance levels at which `t` equals the critical value."""

    def compute_residual(log_level: np.ndarray, t: np.ndarray, *components: np.ndarray) -> np.ndarray:
        """Return the log-scale difference between the critical value and `t`, which is 0 at the p-value."""
        return np.log1p(_compute_critical_values(np.exp(log_level), *components)) - np.log1p(t)

    p = np.select([np.isnan(t), t == 0], [np.nan, 1], MIN_P_VALUE)
    is_bracketed = (t > 0) & (t < _compute_critical_values(MIN_P_VALUE, *variances, *degrees_of_freedom))
    if is_bracketed.any():
        arguments = tuple(values[is_bracketed] for values in (t, *variances, *degrees_of_freedom))
        root = find_root(compute_residual, (np.log(MIN_P_VALUE), 0.0), args=arguments, tolerances={"xatol": 1e-12})
        p[is_bracketed] = np.exp(root.x)
    return p


def _compute_seed_p_values(
    differences: np.ndarray, variances: np.ndarray, degrees_of_freedom: np.ndarray
) -> np.ndarray:
    """Return the p-values of Student's two-sample t-test over seeds, of shape `[tests]`.

    Against a deterministic model, it reduces to the one-sample test.
    """
    seed_counts, df = degrees_of_freedom + 1, degrees_of_freedom.sum(axis=0)
    pooled_variances = (variances * seed_counts * degrees_of_freedom).sum(axis=0) / np.maximum(df, 1)
    t = _divide_arrays(differences, np.sqrt(pooled_variances * ((degrees_of_freedom > 0) / seed_counts).sum(axis=0)))
    return np.where(df > 0, np.maximum(2 * stdtr(np.maximum(df, 1), -np.abs(t)), MIN_P_VALUE), np.nan)
