import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.multitest import multipletests

from bench.scoring.significance import MIN_P_VALUE, SIGNIFICANCE_LEVEL, Sample, apply_holm_correction, compare_samples


def simulate_samples(rng, seed_counts, effect_size=0.0, seed_noise=0.02, dialogue_count=150):
    """Return the samples of two models on one test set. The first model's hit rate is higher by `effect_size`.

    The turns of a dialogue are correlated: they share a base hit rate and a random offset for each model. A seed count
    of 0 in `seed_counts` denotes a deterministic model.
    """
    label_counts = rng.integers(1, 9, dialogue_count)
    base_hit_rates = rng.uniform(0.35, 0.65, dialogue_count)
    samples = []
    for seed_count, model_effect in zip(seed_counts, (effect_size, 0), strict=True):
        hit_rates = base_hit_rates + model_effect + rng.uniform(-0.15, 0.15, dialogue_count)
        seed_offsets = rng.normal(0, seed_noise, (seed_count, 1)) if seed_count else np.zeros((1, 1))
        hits = rng.binomial(label_counts, (hit_rates + seed_offsets).clip(0, 1))
        samples.append(Sample.from_sums(hits, np.broadcast_to(label_counts, hits.shape), deterministic=not seed_count))
    return tuple(samples)


@pytest.mark.parametrize("seed_noise", [0.0, 0.03, 0.1])
@pytest.mark.parametrize("seed_counts", [(2, 2), (3, 3), (5, 5), (2, 5), (5, 0), (3, 0)], ids=str)
def test_false_positive_rate_is_bounded(seed_counts, seed_noise):
    rng = np.random.default_rng(0)
    pairs = [simulate_samples(rng, seed_counts, seed_noise=seed_noise, dialogue_count=60) for _ in range(1200)]
    assert np.mean([comparison.p < SIGNIFICANCE_LEVEL for comparison in compare_samples(pairs)]) <= 0.065


@pytest.mark.parametrize("effect_size", [0.1, -0.1])
def test_true_effect_is_detected_with_correct_sign(effect_size):
    rng = np.random.default_rng(1)
    comparisons = compare_samples([simulate_samples(rng, (5, 5), effect_size, dialogue_count=400) for _ in range(200)])
    is_detected = [comparison.p < SIGNIFICANCE_LEVEL and comparison.t * effect_size > 0 for comparison in comparisons]
    assert np.mean(is_detected) > 0.95


def test_confidence_interval_has_nominal_coverage():
    rng = np.random.default_rng(2)
    bounds = np.array([simulate_samples(rng, (5, 0))[0].compute_interval() for _ in range(600)])
    assert 0.935 <= np.mean((bounds[:, 0] < 0.5) & (bounds[:, 1] > 0.5)) < 1


def test_t_statistic_and_p_value_match_formula():
    rng = np.random.default_rng(3)
    label_counts = rng.integers(1, 6, 40)
    hits_by_model = rng.binomial(label_counts, 0.6, (3, 40)), rng.binomial(label_counts, 0.5, (5, 40))
    hit_differences = hits_by_model[0].mean(axis=0) - hits_by_model[1].mean(axis=0)
    difference = hit_differences.sum() / label_counts.sum()
    metric_values = [hits.sum(axis=1) / label_counts.sum() for hits in hits_by_model]
    dialogue_variance = 40 / 39 * ((hit_differences - difference * label_counts) ** 2).sum() / label_counts.sum() ** 2
    variances = np.array([dialogue_variance, *(stats.sem(values) ** 2 for values in metric_values)])

    def compute_critical_value(tail_probability):
        return np.average(stats.t.isf(tail_probability, [39, 2, 4]), weights=variances)

    samples = tuple(Sample.from_sums(hits, np.broadcast_to(label_counts, hits.shape)) for hits in hits_by_model)
    [actual] = compare_samples([samples])
    assert actual.t == pytest.approx(difference / variances.sum() ** 0.5)
    assert compute_critical_value(actual.p / 2) == pytest.approx(actual.t)
    assert compute_critical_value(0.025) == pytest.approx(stats.t.isf(0.025, actual.df))
    assert actual.p_seeds == pytest.approx(stats.ttest_ind(*metric_values).pvalue)


def test_deterministic_comparison_matches_paired_t_test():
    scores_by_model = np.random.default_rng(4).random((2, 1, 30))
    samples = tuple(Sample.from_sums(scores, np.ones_like(scores), deterministic=True) for scores in scores_by_model)
    [actual] = compare_samples([samples])
    expected = stats.ttest_rel(*scores_by_model[:, 0])
    assert (actual.t, actual.p, actual.df) == pytest.approx((expected.statistic, expected.pvalue, 29))
    assert np.isnan(actual.p_seeds)


def test_corpus_level_metric_uses_only_seed_variance():
    stochastic_sample = Sample.from_totals([0.2, 0.3, 0.26])
    deterministic_sample, other_sample = (Sample.from_totals([value], deterministic=True) for value in (0.1, 0.5))
    pairs = [(stochastic_sample, deterministic_sample), (deterministic_sample, other_sample)]
    actual, untestable_comparison = compare_samples(pairs)
    expected = stats.ttest_1samp(stochastic_sample.metric_values, 0.1)
    assert (actual.p, actual.p_holm, actual.p_seeds) == pytest.approx([expected.pvalue] * 3)
    assert stochastic_sample.compute_interval() == pytest.approx(tuple(expected.confidence_interval()))
    assert np.isnan([untestable_comparison.p, *deterministic_sample.compute_interval()]).all()


def test_stochastic_model_with_single_seed_has_no_p_value():
    single_seed_sample, other_sample = simulate_samples(np.random.default_rng(5), (1, 5), effect_size=0.3)
    [comparison] = compare_samples([(single_seed_sample, other_sample)])
    assert comparison.difference > 0.2
    assert not comparison.significant
    assert np.isnan([comparison.t, comparison.p, comparison.p_seeds]).all()
    lower_bound, upper_bound = single_seed_sample.compute_interval()
    assert lower_bound < single_seed_sample.mean < upper_bound


def test_zero_variance_yields_extreme_p_values_and_zero_width_interval():
    all_hits, no_hits = (Sample.from_sums(np.full((2, 9), hit_count), np.full((2, 9), 3)) for hit_count in (3, 0))
    comparisons = compare_samples([(all_hits, all_hits), (all_hits, no_hits)])
    assert [comparison.p for comparison in comparisons] == [1, MIN_P_VALUE]
    assert all_hits.compute_interval() == (1, 1)


@given(
    st.integers(0, 10**6), st.tuples(st.sampled_from([0, 2, 3, 5]), st.sampled_from([0, 2, 4])), st.floats(-0.2, 0.2)
)
def test_p_value_is_invariant_to_model_and_dialogue_order(seed, seed_counts, effect_size):
    samples = simulate_samples(np.random.default_rng(seed), seed_counts, effect_size, dialogue_count=20)
    reordered_samples = tuple(
        Sample(sample.metric_values[::-1], sample.residuals[::-1], sample.deterministic) for sample in samples
    )
    original, swapped, reordered = compare_samples([samples, samples[::-1], reordered_samples])
    assert (original.t, original.p) == pytest.approx((-swapped.t, swapped.p))
    assert (original.t, original.p) == pytest.approx((reordered.t, reordered.p))
    assert 0 < original.p <= original.p_holm <= 1
    assert (original.p < SIGNIFICANCE_LEVEL) == (abs(original.difference) > original.margin)


def test_holm_correction_matches_statsmodels_and_skips_nan():
    p_values = np.random.default_rng(6).random(30).round(1) ** 4
    actual = apply_holm_correction(np.insert(p_values, 3, np.nan))
    assert np.isnan(actual[3])
    assert np.delete(actual, 3) == pytest.approx(multipletests(p_values, method="holm")[1])
