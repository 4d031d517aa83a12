"""Optuna's search over the decoder settings that published trackers tune for each dataset."""

from collections.abc import Callable, Container

from siamedge.runtime.bundle.settings import DecoderSettings, FrozenModel
from siamedge.runtime.errors import InputError, import_optional
from siamedge.runtime.progress import create_progress_bar

SEARCH_RANGES = {
    "window_influence": (0.0, 1.0),
    "size_rate": (0.1, 1.0),
    "penalty_k": (0.0, 0.5),
    "scale_penalty": (0.9, 1.0),
    "scale_step": (1.01, 1.1),
}


class Trial(FrozenModel):
    """One set of values, and its success AUC on the search videos."""

    settings: dict[str, float]
    auc: float


def get_tunable_values(settings: DecoderSettings, keys: Container[str] = SEARCH_RANGES) -> dict[str, float]:
    """Return the values in `settings` that are in `keys`, and have a search range and an effect.

    Raises:
        InputError: If there is none.
    """
    values = settings.model_dump(exclude=settings.find_inapplicable_keys())
    if values.get("scale_count") == 1:
        values = {"window_influence": values["window_influence"]}
    if not (tunable_values := {key: values[key] for key in SEARCH_RANGES if key in values and key in keys}):
        raise InputError(f"This {settings.decoder} decoder uses none of {', '.join(SEARCH_RANGES)}.")
    return tunable_values


def search_settings(
    measure_auc: Callable[[dict[str, float]], float], initial: dict[str, float], trial_count: int, seed: int
) -> list[Trial]:
    """Return `trial_count` trials of a seeded TPE search over the keys of `initial`, whose values are the first."""
    optuna = import_optional("optuna", "export")
    distributions = {
        key: optuna.distributions.FloatDistribution(min(value, *SEARCH_RANGES[key]), max(value, *SEARCH_RANGES[key]))
        for key, value in initial.items()
    }
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    finally:
        optuna.logging.set_verbosity(verbosity)
    trials = [Trial(settings=initial, auc=measure_auc(initial))]
    study.add_trial(optuna.trial.create_trial(params=initial, distributions=distributions, value=trials[0].auc))
    for _ in create_progress_bar(range(trial_count - 1), "Searching", unit="trial"):
        suggestion = study.ask(distributions)
        values = {key: round(value, 3) for key, value in suggestion.params.items()}
        trials.append(Trial(settings=values, auc=measure_auc(values)))
        study.tell(suggestion, trials[-1].auc)
    return trials


def revert_minor_changes(
    measure_auc: Callable[[dict[str, float]], float], trials: list[Trial], tolerance: float
) -> Trial:
    """Return the best of `trials`, with each setting reset to the first trial's if that costs under `tolerance` in all.

    A setting that hardly matters has a random value in the best trial, and would be accepted with one that matters.
    """
    original, best = trials[0], max(trials, key=lambda trial: trial.auc)
    min_auc = best.auc - tolerance
    if original.auc >= min_auc:
        return original
    for key, value in original.settings.items():
        values = best.settings | {key: value}
        if values not in (best.settings, original.settings) and (auc := measure_auc(values)) >= min_auc:
            best = Trial(settings=values, auc=auc)
    return best
