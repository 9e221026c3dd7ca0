"""Rivals that compare a row with the direction of its predicted class c."""

from numbers import Real

import numpy as np

from farfield._utils.arrays import Array
from farfield.detectors.registry import NotApplicableError
from farfield.detectors.rivals.base import Blocks, LinearHead, Rival, ratio, top_logit, train_mean
from farfield.errors import InputError, abbreviate
from farfield.geometry.devices import (
    DeviceArray,
    as_float64,
    fetch,
    namespace,
    send,
    sum_by_class,
    zeros,
)
from farfield.geometry.radial import row_norms, row_squares


class FDBD(Rival):
    """Scores by fDBD: the mean distance to the predicted class's decision boundaries, over |z - train mean|.

    Parameters
    ----------
    head
        The classifier's last layer: a weight (K, d) and a bias (K,).

    Examples
    --------
    >>> import numpy as np
    >>> y, head = np.arange(200) % 2, (np.eye(2, 4), np.zeros(2))
    >>> X = 4 * np.eye(4)[y] + np.random.default_rng(0).random((200, 4))
    >>> usual, odd = FDBD(head).fit(X).score_samples([X[0], [0.5, 0.5, 0.5, 0.5]])
    >>> bool(usual > odd)
    True
    """

    def __init__(self, head: LinearHead | None = None) -> None:
        self.head = head

    def learn(self, blocks: Blocks, codes: Array | None = None) -> dict[str, Array]:
        if len(self._linear_head()[0]) < 2:
            raise NotApplicableError("fDBD needs a head with at least two classes.")
        return {"mean": train_mean(blocks)}

    def _score(self, rows: DeviceArray, logits: DeviceArray) -> DeviceArray:
        xp = namespace(rows)
        predicted, which = xp.unique_inverse(logits.argmax(1))
        margins = top_logit(logits)[:, None] - logits
        to_boundaries = ratio(margins, self._weight_distances(predicted)[which]).sum(1)
        to_mean = xp.clip(row_norms(rows - self.state_["mean"]), 1e-12, None)
        return to_boundaries / (logits.shape[1] - 1) / to_mean

    def _weight_distances(self, classes: DeviceArray) -> DeviceArray:
        """Compute |w_c - w_k| for these classes c and all k. All pairs of 21,000 would take 3.5 GB."""
        weight, _ = self._linear_head()
        weight = weight - weight.mean(0)
        squares = row_squares(weight)
        sums = squares[classes, None] + squares
        distances = sums - 2 * weight[classes] @ weight.T
        distances[distances <= 1e-13 * sums] = 0  # equal weights, between which there is no boundary
        return namespace(distances).sqrt(distances)


class NCI(Rival):
    """Scores by the predicted class's weight vector, projected on the direction from the train mean to z.

    Parameters
    ----------
    head
        The classifier's last layer: a weight (K, d) and a bias (K,).
    alpha
        The weight of the L1 norm of z, which is added to the score.

    Examples
    --------
    >>> import numpy as np
    >>> y, head = np.arange(200) % 2, (np.eye(2, 4), np.zeros(2))
    >>> X = 4 * np.eye(4)[y] + np.random.default_rng(0).random((200, 4))
    >>> usual, odd = NCI(head).fit(X).score_samples([X[0], [0.5, 0.5, 0.5, 0.5]])
    >>> bool(usual > odd)
    True
    """

    def __init__(self, head: LinearHead | None = None, *, alpha: float = 1e-4) -> None:
        self.head = head
        self.alpha = alpha

    def learn(self, blocks: Blocks, codes: Array | None = None) -> dict[str, Array]:
        self._linear_head()
        if not isinstance(self.alpha, Real) or not self.alpha >= 0:
            raise InputError(f"NCI's alpha must be a number of at least 0, not {self.alpha!r}.")
        return {"mean": train_mean(blocks)}

    def _score(self, rows: DeviceArray, logits: DeviceArray) -> DeviceArray:
        weight, _ = self._linear_head()
        centred = rows - self.state_["mean"]
        projection = ratio(
            namespace(rows).linalg.vecdot(weight[logits.argmax(1)], centred), row_norms(centred)
        )
        return projection + self.alpha * abs(rows).sum(1)


class SHE(Rival):
    """Scores by the dot product of z and the mean of its predicted class's correctly classified train rows.

    `fit` needs the labels, which in sorted order are the columns of the logits.

    Parameters
    ----------
    head
        The classifier's last layer: a weight (K, d) and a bias (K,). Without it, pass `logits` (N, K) to
        `fit` and `score_samples`.

    Examples
    --------
    >>> import numpy as np
    >>> y, head = np.arange(200) % 2, (np.eye(2, 4), np.zeros(2))
    >>> X = 4 * np.eye(4)[y] + np.random.default_rng(0).random((200, 4))
    >>> usual, odd = SHE(head).fit(X, y).score_samples([X[0], [0.5, 0.5, 0.5, 0.5]])
    >>> bool(usual > odd)
    True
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
        sums = zeros((classes, rows.shape[1]), like=rows)
        counts = np.zeros(classes, np.int64)
        start = 0
        for rows, logits in blocks():
            labels = codes[start : start + len(rows)]
            predicted = logits.argmax(1)
            correct = predicted == send(labels, like=rows)
            sums += sum_by_class(as_float64(rows[correct]), predicted[correct], classes)
            counts += np.bincount(labels[fetch(correct)], minlength=classes)
            start += len(rows)
        if not counts.all():
            raise NotApplicableError(
                "SHE needs a correctly classified train row in each class, and has none in class "
                f"{abbreviate(np.flatnonzero(counts == 0).tolist())} (counted from 0)."
            )
        return {"patterns": fetch(sums) / counts[:, None]}

    def _score(self, rows: DeviceArray, logits: DeviceArray) -> DeviceArray:
        return namespace(rows).linalg.vecdot(rows, self.state_["patterns"][logits.argmax(1)])
