"""The sampler of `bench tune`. A proposal depends only on the earlier trials, so a search can be resumed."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from bench.errors import require_extra
from bench.settings import Range

with require_extra("tune"):
    import optuna

SearchSpace = Mapping[str, Range | Sequence[Any]]
SOBOL_TRIAL_COUNT = 8
"""The number of trials before the TPE sampler replaces a Sobol sequence. Random points would often cluster."""


class Trial(BaseModel):
    """The searched settings and the validation score of one training run."""

    settings: dict[str, Any]
    score: float | None = None
    """None if the trial was pruned, or if training failed, for example because the learning rate was too high."""
    curve: list[float] = []
    """The validation score after each epoch of the tuned stage. Empty if training failed."""
    inputs: dict[str, str] = {}
    """The checksums of the run's inputs, as in `RunRecord.inputs`."""


def propose_settings(space: SearchSpace, trials: Sequence[Trial]) -> dict[str, Any]:
    """Return the next settings to evaluate in `space`. `trials[0]` must be the trial of the default settings."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    distributions = {key: _build_distribution(domain) for key, domain in space.items()}
    if len(trials) < SOBOL_TRIAL_COUNT:
        candidates = [
            point
            for point in _sample_sobol_points(distributions)
            if not any(_are_settings_close(point, trial.settings) for trial in trials)
        ]
        if candidates:
            return next((point for point in candidates if _extends_best_value(space, point, trials)), candidates[0])
    study = optuna.create_study(
        direction="maximize", sampler=optuna.samplers.TPESampler(seed=len(trials), n_startup_trials=1)
    )
    for trial in trials:
        if trial.score is not None and all(_contains_value(space[key], value) for key, value in trial.settings.items()):
            study.add_trial(optuna.create_trial(params=trial.settings, distributions=distributions, value=trial.score))
    return study.ask(distributions).params


def _extends_best_value(space: SearchSpace, settings: Mapping[str, Any], trials: Sequence[Trial]) -> bool:
    """Return whether the best value in `trials` is their minimum or maximum, and `settings` lies beyond it.

    The result is False unless `space` consists of a single `Range`.
    """
    (key, domain), *other_dimensions = space.items()
    if other_dimensions or not isinstance(domain, Range):
        return False
    best_value = max(trials, key=lambda trial: -math.inf if trial.score is None else trial.score).settings[key]
    trial_values = [trial.settings[key] for trial in trials]
    return bool(settings[key] > best_value == max(trial_values) or settings[key] < best_value == min(trial_values))


def _sample_sobol_points(distributions: dict[str, Any]) -> list[dict[str, Any]]:
    """Return Optuna's Sobol points, with floats rounded to 2 significant digits.

    Two points are dropped: the first only lets Optuna infer the search space, and the second is a corner of it.
    """
    with warnings.catch_warnings(action="ignore"):
        study = optuna.create_study(sampler=optuna.samplers.QMCSampler(seed=0, warn_independent_sampling=False))
    points = [study.tell(study.ask(distributions), 0).params for _ in range(4 * SOBOL_TRIAL_COUNT)][2:]
    return [
        {key: float(f"{value:.2g}") if isinstance(value, float) else value for key, value in point.items()}
        for point in points
    ]


def _are_settings_close(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Return whether each float in `first` is within 30% of its value in `second`, and all other values are equal."""
    return all(
        math.isclose(value, second[key], rel_tol=0.3) if isinstance(value, float) else value == second[key]
        for key, value in first.items()
    )


def _build_distribution(domain: Range | Sequence[Any]) -> Any:
    """Return the categorical, integer or float Optuna distribution over `domain`."""
    if not isinstance(domain, Range):
        return optuna.distributions.CategoricalDistribution(domain)
    is_integer = isinstance(domain.low, int) and isinstance(domain.high, int)
    distribution_class = optuna.distributions.IntDistribution if is_integer else optuna.distributions.FloatDistribution
    return distribution_class(domain.low, domain.high, domain.log)


def _contains_value(domain: Range | Sequence[Any], value: Any) -> bool:
    """Return whether `domain` contains `value`. A setting's default value may lie outside its search domain."""
    return domain.low <= value <= domain.high if isinstance(domain, Range) else value in domain
