"""What a careful person would write in NumPy or torch, and two libraries, each with all rows in memory."""

import itertools
import time

import numpy as np
from scipy import sparse

from farfield._utils.arrays import spans
from farfield.geometry.devices import in_threads


def timed(function, *arguments):
    began = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - began


def product_rate(dtype) -> float:
    """GFLOP/s of a large matrix product, the best of three."""
    square = np.ones((3000, 3000), dtype)
    return 2 * 3000**3 / min(timed(np.matmul, square, square)[1] for _ in range(3)) / 1e9


def mapped(rows, beta):
    rows = rows.astype(np.float64)
    rows *= np.vecdot(rows, rows)[:, None] ** (-beta / 2)
    return rows


def numpy_fit(rows, labels, beta):
    """In blocks that stay in cache, with the symmetric product, and without a pass to centre the rows."""
    counts, width = np.bincount(labels), rows.shape[1]
    second, sums = np.zeros((width, width)), np.zeros((len(counts), width))
    for span in spans(len(rows), max(4096, len(counts))):
        block, count = mapped(rows[span], beta), span.stop - span.start
        second += block.T @ block
        sums += (
            sparse.csr_array((np.ones(count), (labels[span], np.arange(count))), (len(counts), count)) @ block
        )
    means, mean = sums / counts[:, None], sums.sum(0) / len(rows)
    weighted = means * np.sqrt(counts)[:, None]
    roots = []
    for matrix in (second - weighted.T @ weighted, second - len(rows) * np.outer(mean, mean)):
        values, vectors = np.linalg.eigh(matrix / len(rows))
        kept = values > 1e-8 * values[-1]
        roots.append(vectors[:, kept] / np.sqrt(values[kept]))
    return mean, *roots, (means - mean) @ roots[0]


def numpy_score(fit, rows, beta):
    mean, within, total, centres = fit
    halves, scores = np.vecdot(centres, centres) / 2, np.empty((3, len(rows)))
    for span in spans(len(rows), 2048):
        block = mapped(rows[span], beta)
        block -= mean
        whitened, marginal = block @ within, block @ total
        closeness = whitened @ centres.T
        closeness -= halves
        md, mmd = np.vecdot(whitened, whitened) - 2 * closeness.max(1), np.vecdot(marginal, marginal)
        scores[:, span] = -md, mmd - md, -mmd
    return scores


def torch_sweep(train_file, labels_file, query_files, betas, device):
    """The whole sweep in plain float64 torch, from `.npy` files to scores of shape (3, betas, rows).

    All rows are sent once and stay on the device.
    """
    import torch

    rows, labels = (torch.from_numpy(np.load(file)).to(device) for file in (train_file, labels_file))
    queries = torch.from_numpy(np.concatenate([np.load(file) for file in query_files])).to(device).double()
    rows = rows.double()
    norms, query_norms = rows.norm(dim=1, keepdim=True), queries.norm(dim=1, keepdim=True)
    counts = torch.bincount(labels).double()[:, None]
    scores = []
    for beta in betas:
        block = rows * norms ** -float(beta)
        second = block.T @ block
        sums = block.new_zeros(len(counts), block.shape[1]).index_add_(0, labels, block)
        means, mean = sums / counts, sums.sum(0) / len(rows)
        roots = []
        for matrix in (second - means.T @ sums, second - len(rows) * torch.outer(mean, mean)):
            values, vectors = torch.linalg.eigh(matrix / len(rows))
            kept = values > 1e-8 * values[-1]
            roots.append(vectors[:, kept] / values[kept].sqrt())
        centres = (means - mean) @ roots[0]
        block = queries * query_norms ** -float(beta) - mean
        whitened = block @ roots[0]
        closeness = whitened @ centres.T - centres.square().sum(1) / 2
        md = whitened.square().sum(1) - 2 * closeness.amax(1)
        mmd = (block @ roots[1]).square().sum(1)
        scores.append(torch.stack([-md, mmd - md, -mmd]))
    return torch.stack(scores, 1).cpu().numpy()


def worst_error(found, expected) -> float:
    """In units of max(distance, 1), where the distance of `rmd` is that of `md`."""
    return float(
        (np.abs(found - expected[: len(found)]) / np.maximum(-expected[[0, 0, 2]], 1)[: len(found)]).max()
    )


def pytorch_ood_seconds(rows, labels, queries, scored: int) -> tuple[float, float]:
    """One beta's `Mahalanobis` and `RMD`, and their worst difference from NumPy on the same slice.

    Fitting is timed on two slices and extended along the line through them. Scoring is timed on 128 rows
    and scaled.
    """
    import torch
    from pytorch_ood.detector import RMD, Mahalanobis

    small = min(len(rows) // 4, 20 * (labels.max() + 1))
    train, classes, probes = (
        torch.tensor(rows[: 2 * small]),
        torch.tensor(labels[: 2 * small]),
        torch.tensor(queries[:128]),
    )
    seconds, scores = 0.0, []
    for kind, factor in ((Mahalanobis, -2), (RMD, -1)):
        _, first = timed(kind(None).fit_features, train[:small], classes[:small])
        fitted, second = timed(kind(None).fit_features, train, classes)
        found, scoring = timed(fitted.predict_features, probes)
        seconds += second + max(second - first, 0) * (len(rows) / small - 2) + scoring * scored / len(probes)
        scores.append(factor * len(train) * found.numpy())  # it does not divide the scatter by N
    expected = numpy_score(numpy_fit(rows[: 2 * small], labels[: 2 * small], 0), queries[:128], 0)
    return seconds, worst_error(np.array(scores), expected)


def faiss_search(rows, queries, k: int, cores: int) -> tuple[np.ndarray, float]:
    """Time faiss's exact search of rows at length 1. Returns the distances to the k-th, and the seconds.

    It gets the fastest of four set-ups on a slice of the rows: its own threads or one call for each core, and
    two sizes of block.
    """
    import faiss

    def search(set_up, rows):
        calls, faiss.cvar.distance_compute_blas_database_bs = set_up

        def call(part):
            faiss.omp_set_num_threads(cores // calls)
            return faiss.knn(part, rows, k, faiss.METRIC_INNER_PRODUCT)[0][:, -1]

        return timed(in_threads, call, np.array_split(queries, calls), calls)

    set_ups = itertools.product({1, cores}, (1024, 4096))
    best = min(set_ups, key=lambda set_up: search(set_up, rows[: max(k, len(rows) // 64)])[1])
    cosines, seconds = search(best, rows)
    return np.sqrt(np.maximum(0, 2 - 2 * np.concatenate(cosines))), seconds
