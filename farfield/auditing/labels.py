"""Wrong labels, from a cross-validated linear probe and a model of the labellers' mistakes.

    P(true class c | row, given label y)  is proportional to  softmax(t * logits + log prior)_c * T[c, y]

The temperature t, the prior and the matrix of mistakes T maximise the likelihood of the given labels. A weak
probe then gets wide probabilities, and so does not turn its own mistakes into flags.
"""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from farfield._utils.arrays import Array, spans, squared_norms
from farfield.auditing.rows import Blocks, places_in_class, sample_of_each_class, unit_blocks, unit_rows

MIN_CLASS_ROWS = 5
"""A class with fewer distinct rows than this is not checked."""

_FEW_ROWS = 5_000  # these get ten folds in place of five, since each row counts
_MAX_FITTED_ROWS = 50_000
_MAX_LOGITS = 20_000_000
_INVERSE_PENALTY = 1.0  # on centred rows of mean square length 1
_ROUNDS = 8
_PRIOR_ROWS = 10  # the weight, in each class, of the belief that all mistakes are equally likely
_RARE_CLASS_ROWS = 50


@dataclass(frozen=True)
class LabelCheck:
    """What the check found. Each array has the shape (N,)."""

    wrong: Array
    """The probability that the label is wrong, or NaN if the row was not checked."""
    suggested: Array
    """The likeliest other class, or -1."""
    flagged: Array
    agreement: float
    """The share of checked labels that the probe predicts, without having seen them."""


def check_labels(blocks: Blocks, codes: Array, groups: Array, skipped: Array) -> LabelCheck:
    """Find the wrong labels among `codes` (N,), where -1 is no label.

    Rows that share a number in `groups` are copies, and cannot vouch for each other's label. The rows of the
    mask `skipped` are left alone.
    """
    codes = np.where(skipped, -1, codes)
    _, firsts, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
    distinct = codes[firsts]
    folds = (places_in_class(distinct) % (10 if len(codes) < _FEW_ROWS else 5))[group_of_row]
    classes = np.flatnonzero(np.bincount(distinct[distinct >= 0]) >= MIN_CLASS_ROWS)
    checked = np.isin(codes, classes)
    wrong, suggested = np.full(len(codes), np.nan), np.full(len(codes), -1)
    if len(classes) < 2:
        return LabelCheck(wrong, suggested, np.zeros(len(codes), bool), np.nan)
    given = np.where(checked, np.searchsorted(classes, codes), -1)

    most = min(_MAX_FITTED_ROWS, _MAX_LOGITS // len(classes))
    sampled = checked
    if checked.sum() > most:
        sampled = checked & sample_of_each_class(given, max(2 * MIN_CLASS_ROWS, most // len(classes)))
    rows = unit_rows(blocks, sampled)
    folds = folds % (folds[sampled].max() + 1)
    probes = _Probes.fit(rows, given[sampled], folds[sampled], len(classes))
    weights = (np.bincount(given[checked]) / np.bincount(given[sampled]))[given[sampled]]
    noise = _Noise.fit(probes.logits(rows, folds[sampled]), given[sampled], weights)
    del rows

    agreed = 0
    for span, block in unit_blocks(blocks):
        for part in spans(len(block), max(1, (1 << 22) // len(classes))):
            here = np.flatnonzero(checked[span][part]) + part.start
            numbers, line = here + span.start, np.arange(len(here))
            logits = probes.logits(block[here], folds[numbers])
            agreed += int((noise.beliefs(logits).argmax(1) == given[numbers]).sum())
            posterior = noise.posterior(logits, given[numbers])
            posterior[line, given[numbers]] = 0
            wrong[numbers], suggested[numbers] = posterior.sum(1), classes[posterior.argmax(1)]
    return LabelCheck(wrong, suggested, _flags(np.nan_to_num(wrong), given), agreed / checked.sum())


def _flags(wrong: Array, given: Array) -> Array:
    """Flag the labels whose chance of being wrong is over 0.2, but at most half of a rare class.

    People's mistakes follow the images, so the probe learns some, and the chances come out too low. Where
    classes are small the probe is noisy instead, and the limit rises to 0.3.
    """
    sizes = np.bincount(given[given >= 0])
    flagged = wrong > 0.2 + 0.1 * min(1, 100 / np.median(sizes))
    mostly_flagged = 2 * np.bincount(given[flagged], minlength=len(sizes)) > sizes
    for code in np.flatnonzero(mostly_flagged & (sizes < _RARE_CLASS_ROWS)):
        own = np.flatnonzero(given == code)
        flagged[own[np.argsort(-wrong[own], kind="stable")[len(own) // 2 :]]] = False
    return np.asarray(flagged)


@dataclass(frozen=True)
class _Probes:
    """One linear probe for each fold, fitted on the others: weights (folds, K, d) and biases (folds, K)."""

    weights: Array
    biases: Array

    @classmethod
    def fit(cls, rows: Array, given: Array, folds: Array, classes: int) -> "_Probes":
        """Fit logistic regressions in which each class weighs the same, so that a rare one is learnt too."""
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        mean = rows.mean(0)
        scale = 1 / max(1e-6, float(np.sqrt(squared_norms(rows - mean).mean())))
        weights = np.zeros((folds.max() + 1, classes, rows.shape[1]), np.float32)
        biases = np.zeros(weights.shape[:2], np.float32)
        for fold in range(len(weights)):
            others = folds != fold
            probe = LogisticRegression(C=_INVERSE_PENALTY, class_weight="balanced", max_iter=200)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)  # the temperature makes up for it
                warnings.filterwarnings("ignore", "The number of unique classes")
                probe.fit((rows[others] - mean) * scale, given[others])
            learnt = probe.classes_[-len(probe.coef_) :]  # of two classes, the first keeps the logit 0
            weights[fold, learnt] = probe.coef_ * scale
            biases[fold, learnt] = probe.intercept_ - weights[fold, learnt] @ mean
        return cls(weights, biases)

    def logits(self, rows: Array, folds: Array) -> Array:
        """Compute each row's logits (n, K) with the probe that has not seen its fold."""
        logits = np.empty((len(rows), self.biases.shape[1]), np.float32)
        for fold, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            logits[folds == fold] = rows[folds == fold] @ weight.T + bias
        return logits


@dataclass(frozen=True)
class _Noise:
    """The temperature, the prior (K,) of the true classes, and P(given label | true class) as (K, K)."""

    temperature: float
    prior: Array
    mistakes: Array

    @classmethod
    def fit(cls, logits: Array, given: Array, weights: Array) -> "_Noise":
        """Fit by expectation-maximisation. Each row stands for `weights` rows of the set."""
        from scipy.sparse import csr_array

        classes = logits.shape[1]
        by_label = csr_array((weights, (given, np.arange(len(given)))))
        prior = np.bincount(given, weights) / weights.sum()
        noise = cls(1.0, prior, _even_mistakes(0.1, prior))
        for _ in range(_ROUNDS):
            noise = noise._with_best_temperature(logits, given, weights)
            for _ in range(5):
                counts = (by_label @ noise.posterior(logits, given)).T  # (true, given)
                prior = (counts.sum(1) + 1) / (counts.sum() + classes)
                counts += _PRIOR_ROWS * _even_mistakes(max(1e-4, 1 - np.trace(counts) / counts.sum()), prior)
                noise = cls(noise.temperature, prior, counts / counts.sum(1, keepdims=True))
        return noise

    def beliefs(self, logits: Array) -> Array:
        """Compute the probabilities (n, K) of the true class, before the given label is seen."""
        return np.asarray(softmax(self.temperature * logits + np.log(self.prior, dtype=np.float32), axis=1))

    def posterior(self, logits: Array, given: Array) -> Array:
        """Compute the probabilities (n, K) of the true class, once the given label is seen."""
        joint = self._joint(logits, given)
        return np.asarray(joint / joint.sum(1, keepdims=True))

    def _joint(self, logits: Array, given: Array) -> Array:
        return np.asarray(self.beliefs(logits) * self.mistakes.T.astype(np.float32)[given])

    def _with_best_temperature(self, logits: Array, given: Array, weights: Array) -> "_Noise":
        def at(log_temperature: float) -> "_Noise":
            return _Noise(float(np.exp(log_temperature)), self.prior, self.mistakes)

        def loss(log_temperature: float) -> float:
            return -float(weights @ np.log(at(log_temperature)._joint(logits, given).sum(1)))

        return at(minimize_scalar(loss, bounds=(-3, 3), method="bounded", options={"xatol": 0.02}).x)


def _even_mistakes(rate: float, prior: Array) -> Array:
    """Make the matrix in which each class is mislabelled at one rate, more often as a common class."""
    others = prior * (1 - np.eye(len(prior)))
    return np.asarray((1 - rate) * np.eye(len(prior)) + rate * others / others.sum(1, keepdims=True))
