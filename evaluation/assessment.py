"""From histograms of held-back patients to a model's figures, confidences and thresholds."""

import operator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import isotonic_regression, minimize
from scipy.special import expit, log_expit, logit

from ..models.blueprint import Blueprint, Noised
from ..models.quality import Assessment, Estimate, Figures, Point, Reliability, name_fields
from ..models.saved import Model, assemble_coder
from ..models.weights import Weights
from ..study.provenance import Provenance
from ..study.relations import find_screen
from ..study.schema import Study
from .histograms import BINS, CENTRES, EDGES, CodeCounts, Histogram, Layout
from .intervals import LEVEL, Numbers, Proportion, estimate_calibration_error, estimate_macro_f1
from .panel import Panel
from .thresholds import count_trusted_bins, is_safe_screen

CALIBRATION_GROUPS = 5

_CURVE_WEIGHT = 50  # patients for which the fitted curve counts, in each bin
_FEWEST_FOR_F1 = 5  # patients who are expected to have a code, and as many deviations
_POINTS = 20
_CHOSEN = 0.995  # the level of an interval at a threshold that the same patients chose


def complete_model(
    study: Study, blueprint: str, weights: Weights, provenance: Provenance, quality: Noised | None
) -> Model:
    """Return the model that a study produced."""
    shape = Blueprint.model_validate_json(blueprint)
    assessment = quality and assess(study, shape, quality)
    return Model(study, shape, assemble_coder(study, blueprint, weights), provenance, assessment)


def lay_out(study: Study, blueprint: Blueprint) -> Layout | Panel:
    """Return the layout of the vector in which a patient says how the model did on them."""
    return (Layout if study.family == "class" else Panel)(study, blueprint)


def assess(study: Study, blueprint: Blueprint, total: Noised) -> Assessment:
    """`total` is the sum of the patients' vectors, with or without noise."""
    if isinstance(layout := lay_out(study, blueprint), Panel):
        return Assessment(confidence=LEVEL, tasks={}, measures=layout.read(total))
    histograms, counts = layout.decode(total)
    wanted, screen, tasks, trusted = study.abstention, find_screen(study), {}, []
    for number, (name, histogram) in enumerate(zip(name_fields(study), histograms, strict=True)):
        goal: dict[str, Any] = {"target": wanted.target(name), "confidence": wanted.confidence}
        allows, limit, f1 = bool, "", {}
        if number == len(counts):
            # Its chance is below each task's, so a record that passes has no task under review.
            allows, limit = partial(operator.ge, min(trusted)), "Some task would still need review."
        else:
            f1 = _measure_codes(counts[number], blueprint.codes[number], histogram)
        if screen and number == screen.task:
            positive = blueprint.locate_codes(study)[number] == screen.positive
            found = Proportion(counts[number].hits @ positive, 0, counts[number].deviations[0] ** 2)
            allows = partial(is_safe_screen, histogram, found=found, **goal)
            limit = "Its mistakes are too many beside the positive records, or the negative ones."
        trusted.append(count_trusted_bins(histogram, **goal, allows=allows))
        patients, reason = max(0, round(histogram.accuracy().trials / blueprint.weighing.mean)), ""
        if not trusted[-1]:
            alone = limit and count_trusted_bins(histogram, **goal)
            reason = limit if alone else _explain(histogram, patients, **goal)
        tasks[name] = _describe(histogram, patients, trusted[-1], goal["target"], reason, f1)
    return Assessment(confidence=wanted.confidence, tasks=tasks)


def decide(assessment: Assessment | None, chances: Numbers) -> tuple[Numbers, NDArray[np.bool_]]:
    """Return, as [records, fields], how often such a code is right, and whether it may stand."""
    confidences, automatic = chances.copy(), np.zeros(chances.shape, dtype=bool)
    for field, own in enumerate(assessment.tasks.values() if assessment else ()):
        knots, heights = np.array(own.calibration).T
        confidences[:, field] = np.interp(logit(chances[:, field]), logit(knots), heights)
        automatic[:, field] = chances[:, field] >= (own.threshold or np.inf)
    return confidences, automatic


def _describe(
    histogram: Histogram, patients: int, trusted: int, target: float, reason: str, f1: dict
) -> Reliability:
    whole = histogram.accuracy()
    right, wrong = _denoise(histogram.right), _denoise(histogram.wrong)
    confidences, figures, curve = _fit_confidences(right, wrong, histogram.deviation), Figures(), ()
    if accuracy := whole.estimate():
        figures = Figures(
            accuracy=accuracy,
            calibration_error=_measure_calibration(histogram, confidences, right + wrong),
            coverage=histogram.coverage(trusted).estimate() if trusted else None,
            retained_accuracy=histogram.accuracy(trusted).estimate(_CHOSEN) if trusted else None,
            **f1,
        )
        curve = trace_curve(
            np.cumsum(right + wrong), np.cumsum(right), least=5 * histogram.deviation
        )
    return Reliability(
        patients=patients,
        figures=figures,
        curve=curve,
        calibration=tuple(zip(expit(CENTRES[::-1]), confidences[::-1].round(6), strict=True)),
        target=target,
        threshold=EDGES[trusted - 1] if trusted else None,
        reason=reason,
    )


def trace_curve(kept: Numbers, right: Numbers, *, least: float = 0) -> tuple[Point, ...]:
    """Both are running sums, from the surest on. A point needs more than `least` to be kept."""
    places = np.unique(np.searchsorted(kept, kept[-1] * np.linspace(0, 1, _POINTS + 1)[1:]))
    places = places[kept[places] > least]
    shares = np.array([kept[places] / kept[-1], right[places] / kept[places]]).round(4).clip(0, 1)
    return tuple(Point(coverage=coverage, accuracy=accuracy) for coverage, accuracy in shares.T)


def _denoise(counts: Numbers) -> Numbers:
    """Return the nearest counts that are not negative. The running sums are the better known."""
    return np.diff(isotonic_regression(np.cumsum(counts)).x.clip(min=0), prepend=0)


def _fit_confidences(right: Numbers, wrong: Numbers, deviation: float) -> Numbers:
    """Fit Platt's curve, and let each bin depart from it as far as its own patients warrant."""

    def loss(line: Numbers) -> float:
        odds = line[0] * CENTRES + line[1]
        departure = (line[0] - 1) ** 2 + (line[1] / 4) ** 2
        return float(departure - right @ log_expit(odds) - wrong @ log_expit(-odds))

    slope, intercept = minimize(loss, np.array([1.0, 0.0]), bounds=[(0, 20), (-50, 50)]).x
    weight = _CURVE_WEIGHT + 20 * deviation**2
    blend = (right + weight * expit(slope * CENTRES + intercept)) / (right + wrong + weight)
    return isotonic_regression(blend, weights=right + wrong + 1, increasing=False).x.clip(0, 1)


def _measure_calibration(histogram: Histogram, confidences: Numbers, sizes: Numbers) -> Estimate:
    middles = (np.cumsum(sizes) - sizes / 2) / sizes.sum()
    groups = np.minimum(middles * CALIBRATION_GROUPS, CALIBRATION_GROUPS - 1).astype(int)
    gaps, variances = [], []
    for within in groups == np.unique(groups)[:, None]:
        of_right, of_wrong = within * (1 - confidences), within * confidences
        gaps.append(of_right @ histogram.right - of_wrong @ histogram.wrong)
        luck = sizes @ (of_right * of_wrong) + 0.5
        variances.append(luck + histogram.covariance(of_right) + histogram.covariance(of_wrong))
    return estimate_calibration_error(np.array(gaps), np.array(variances), sizes.sum())


def _measure_codes(counts: CodeCounts, trained: dict[str, float], histogram: Histogram) -> dict:
    """Choose codes by how common they were in training, so that this noise has no say in it."""
    shares = np.array(list(trained.values())) / sum(trained.values())
    expected = shares * histogram.accuracy().trials
    common = expected >= _FEWEST_FOR_F1 * max(1, counts.deviations[0])
    hits, misses, least = counts.hits[common], counts.misses[common], expected[common]
    f1 = estimate_macro_f1(hits, misses, noise=counts.deviations, least=least)
    return {"macro_f1": f1, "macro_f1_codes": int(common.sum())}


def _explain(histogram: Histogram, count: int, target: float, confidence: float) -> str:
    whole = histogram.accuracy()
    wanted = f"{100 * target:g}% accuracy with {100 * confidence:g}% confidence"
    patients = f"About {count:,} labelled patients"
    if whole.flawless().doubt(target) > 1 - confidence:
        remedy = "more patients or a larger epsilon" if histogram.deviation else "more patients"
        return f"{patients} cannot show {wanted}, even with no mistake. That needs {remedy}."
    best = max(map(histogram.accuracy, range(1, BINS, 2)), key=lambda own: own.least(confidence))
    if best.hits <= 0:
        return f"{patients} do not show {wanted}. Hardly any is coded rightly."
    share, right = (
        min(1, max(0, x))
        for x in (best.trials / whole.trials, best.hits / max(best.trials, best.hits))
    )
    return (
        f"{patients} do not show {wanted}. The best evidence is for the surest {share:.0%}, of "
        f"which about {right:.1%} are right."
    )
