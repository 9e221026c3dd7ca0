"""Rivals that compare a row with the direction of its predicted class c."""

from numbers import Real

import numpy as np

from farfield._utils.arrays import Array, squared_norms
from farfield.detectors.rivals.base import Blocks, LinearHead, NotApplicableError, Rival, ratio, train_mean
from farfield.errors import InputError, abbreviate
from farfield.geometry.radial import row_norms


class FDBD(Rival):
    """fDBD: the mean distance to the boundaries between c and the other classes, over |z - train mean|."""

    def __init__(self, head: LinearHead | None = None) -> None:
        self.head = head

    def learn(self, blocks: Blocks, codes: Array | None = None) -> dict[str, Array]:
        if len(self._linear_head()[0]) < 2:
            raise NotApplicableError("fDBD needs a head with at least two classes.")
        return {"mean": train_mean(blocks)}

    def _score(self, rows: Array, logits: Array) -> Array:
        predicted, which = np.unique(logits.argmax(1), return_inverse=True)
        margins = logits.max(1, keepdims=True) - logits
        to_boundaries = ratio(margins, self._weight_distances(predicted)[which]).sum(1)
        to_mean = np.maximum(row_norms(rows - self.state_["mean"]), 1e-12)
        return np.asarray(to_boundaries / (logits.shape[1] - 1) / to_mean)

    def _weight_distances(self, classes: Array) -> Array:
        """|w_c - w_k| for these classes c and all k. All pairs of 21,000 classes would take 3.5 GB."""
        weight, _ = self._linear_head()
        weight = weight - weight.mean(0)
        squares = squared_norms(weight)
        sums = squares[classes, None] + squares
        distances = sums - 2 * weight[classes] @ weight.T
        distances[distances <= 1e-13 * sums] = 0  # equal weights, between which there is no boundary
        return np.asarray(np.sqrt(distances))


class NCI(Rival):
    """w_c projected on the direction from the train mean to z, plus `alpha` times the L1 norm of z."""

    def __init__(self, head: LinearHead | None = None, *, alpha: float = 1e-4) -> None:
        self.head = head
        self.alpha = alpha

    def learn(self, blocks: Blocks, codes: Array | None = None) -> dict[str, Array]:
        self._linear_head()
        if not isinstance(self.alpha, Real) or not self.alpha >= 0:
            raise InputError(f"NCI's alpha must be a number of at least 0, not {self.alpha!r}.")
        return {"mean": train_mean(blocks)}

    def _score(self, rows: Array, logits: Array) -> Array:
        weight, _ = self._linear_head()
        centred = rows - self.state_["mean"]
        projection = ratio(np.vecdot(weight[logits.argmax(1)], centred), row_norms(centred))
        return np.asarray(projection + self.alpha * np.abs(rows).sum(1))


class SHE(Rival):
    """The product of z and the mean of class c's correctly classified train rows.

    `fit` needs the labels, which in sorted order are the columns of the logits.
    """

    def __init__(self, head: LinearHead | None = None) -> None:
        self.head = head

    def learn(self, blocks: Blocks, codes: Array | None = None) -> dict[str, Array]:
        if codes is None:
            raise NotApplicableError("SHE needs the labels of the train rows.")
        rows, logits = next(iter(blocks()))
        classes = logits.shape[1]
        if codes.max() + 1 != classes:
            raise NotApplicableError(
                f"SHE needs train rows of each of the {classes} classes that have a logit, but the labels "
                f"name {codes.max() + 1}."
            )
        sums = np.zeros((classes, rows.shape[1]))
        counts = np.zeros(classes, np.int64)
        start = 0
        for rows, logits in blocks():
            labels = codes[start : start + len(rows)]
            correct = logits.argmax(1) == labels
            np.add.at(sums, labels[correct], rows[correct].astype(np.float64))
            counts += np.bincount(labels[correct], minlength=classes)
            start += len(rows)
        if not counts.all():
            raise NotApplicableError(
                "SHE needs a correctly classified train row in each class, and has none in class "
                f"{abbreviate(np.flatnonzero(counts == 0).tolist())} (counted from 0)."
            )
        return {"patterns": sums / counts[:, None]}

    def _score(self, rows: Array, logits: Array) -> Array:
        return np.asarray(np.vecdot(rows, self.state_["patterns"][logits.argmax(1)]))
