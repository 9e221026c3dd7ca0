"""The formulas in plain float64, with loops, and features that are hard on anything faster."""

import numpy as np
from sklearn.covariance import ledoit_wolf


def phi(rows, beta):
    rows = np.asarray(rows, np.float64)
    return np.array([row / np.linalg.norm(row) ** beta if row.any() else row for row in rows])


def inverse_root(matrix, most):
    values, vectors = np.linalg.eigh(matrix)
    kept = [index for index in np.argsort(-values)[:most] if values[index] > 1e-8 * values.max()]
    return vectors[:, kept] / np.sqrt(values[kept])


def scatters(rows, labels):
    means = {label: rows[labels == label].mean(0) for label in np.unique(labels)}
    residuals = rows - np.array([means[label] for label in labels])
    offsets = np.array([means[label] for label in labels]) - rows.mean(0)
    return means, residuals, residuals.T @ residuals / len(rows), offsets.T @ offsets / len(rows)


def scores(train, labels, queries, beta, shrinkage="auto"):
    """`md`, `rmd` and `mmd`, stacked."""
    train, queries = phi(train, beta), phi(queries, beta)
    means, residuals, within, between = scatters(train, np.asarray(labels))
    (count, width), classes = train.shape, len(means)
    caps = count - classes, count - 1
    if shrinkage == "auto" and count - classes < 4 * width:
        within, caps = ledoit_wolf(residuals, assume_centered=True)[0], (width, width)
    root, total_root = inverse_root(within, caps[0]), inverse_root(within + between, caps[1])
    to_class = np.min([(((queries - mean) @ root) ** 2).sum(1) for mean in means.values()], 0)
    to_mean = (((queries - train.mean(0)) @ total_root) ** 2).sum(1)
    return np.stack([-to_class, to_mean - to_class, -to_mean])


def worst_error(found, expected):
    """In units of max(distance, 1). For `rmd` the distance is that of `md`."""
    return (np.abs(found - expected) / np.maximum(-expected[[0, 0, 2]], 1)).max()


KINDS = ("relu", "layernorm", "far", "tight", "sparse", "unit")


def features(kind, count, width=24, classes=5, seed=0):
    """Train rows and labels, and queries of which some are train rows, some ID and some OOD."""
    generator = np.random.default_rng(seed)
    mixing = np.linalg.qr(generator.normal(size=(width, width)))[0] * np.arange(1, width + 1)[:, None] ** -0.8
    centres = generator.normal(size=(classes, width)) @ mixing * 2
    labels = np.r_[np.arange(classes), generator.integers(classes, size=count + 100 - classes)]
    rows = centres[labels] + generator.normal(size=(count + 100, width)) @ mixing * (
        0.003 if kind == "tight" else 1
    )
    rows[-50:] = generator.normal(size=(50, width)) * 0.7
    if kind in ("relu", "sparse"):
        rows = np.maximum(rows + 0.2, 0) * np.exp(generator.normal(0, 0.2, (len(rows), 1)))
    if kind == "sparse":  # features that fire in one train row each, which gives those rows full leverage
        rows[:, :4] = 0
        rows[range(4), range(4)] = rows[range(-4, 0), range(4)] = 3
    if kind == "layernorm":
        rows = (rows - rows.mean(1, keepdims=True)) / rows.std(1, keepdims=True)
        rows = rows * generator.uniform(0.5, 1.5, width) + generator.normal(0, 0.3, width)
    if kind == "unit":
        rows = phi(rows + 0.3, 1)
    rows = (rows + {"far": 300, "tight": 1}.get(kind, 0)).astype(np.float32)
    return rows[:count], labels[:count], np.r_[rows[:20], rows[count:]]


def plain_fused(train, labels, scale_rows, queries):
    """The fused score. All but `labels` hold one array for each layer, the last layer first."""
    total = 0
    for weight, fitted, held_out, rows in zip((1, 0.5), train, scale_rows, queries, strict=False):
        usual, distances = -scores(fitted, labels, held_out, 1), -scores(fitted, labels, rows, 1)
        for variant in (0, 1) if len(set(labels)) > 1 else (0,):
            median, tail = np.percentile(usual[variant], [50, 95])
            total = total + weight * (distances[variant] - median) / (tail - median)
    return -total
