"""Heads, accuracy, calibration and linear probes."""

import dataclasses

import numpy as np
from scipy.special import softmax

from farfield._utils.arrays import Array
from farfield.detectors.scoring import Scorer
from farfield.evaluation.calibration import reliability_curve, smooth_ece
from farfield.geometry.dimension import sample_rows
from farfield.pipeline.jobs import Job
from farfield.pipeline.stored import Head, blocks, codes_among, read_gaussians, read_labels
from farfield.storage.store import Artifact, Named, Store


def head(job: Job, store: Store) -> None:
    """The logits of the train classes: by a linear probe, the network's own head, or as they were given."""
    arrays: dict[str, Named]
    if "rows" in job.inputs:
        from farfield.evaluation.probes import linear_probe  # scikit-learn is slow to import

        labels = read_labels(job.open(store, "index"))
        firsts = np.unique(labels.codes, return_index=True)[1]  # so that no class is missing from the sample
        chosen = np.union1d(firsts, sample_rows(len(labels.codes), 50_000 - len(firsts)))
        weight, bias = linear_probe(
            job.open(store, "rows").array("embedding").take(chosen), labels.codes[chosen]
        )
        source, classes = "linear probe", labels.names
    else:
        classes, columns = job.context["classes"], np.array(job.context["columns"])
        if "resolve" not in job.inputs:
            store.save(
                job.recipe,
                record={"source": "logits", "classes": classes},
                arrays={"columns": (("class",), columns)},
            )
            return
        weight, bias = (job.open(store, "resolve").array(name)[:][columns] for name in ("weight", "bias"))
        source = "head"
    arrays = {"weight": (("class", "feature"), weight), "bias": (("class",), bias)}
    store.save(job.recipe, record={"source": source, "classes": classes}, arrays=arrays)


def accuracy(job: Job, store: Store) -> None:
    """A shifted set is judged among its own classes alone, as ImageNet-R and -A are."""
    classes, rows = job.open(store, "train_index").record["classes"], job.open(store, "rows")
    truth = codes_among(read_labels(job.open(store, "index")), classes)
    allowed = np.unique(truth)
    if not job.settings["own_classes_only"] or len(allowed) < 2:
        allowed = np.arange(len(classes))
    record: dict[str, float | str] = {}
    tables = {}
    if "fit" in job.inputs:
        fit = read_gaussians(job.open(store, "fit"))
        scorer = Scorer(dataclasses.replace(fit, centres=fit.centres[allowed]), float32=True)
        nearest = np.concatenate([scorer(block).nearest for _, block in blocks(rows.array("embedding"))])
        correct = allowed[nearest] == truth
        share = float(correct.mean())
        record = {"source": "nearest class", "accuracy": share, "nearest_class_accuracy": share}
    if "head" in job.inputs:
        found = Head.read(job.open(store, "head"))
        confidence, correct = _predictions(found, rows, allowed, truth)
        record |= {
            "source": found.source,
            "accuracy": float(correct.mean()),
            "smooth_ece": smooth_ece(confidence, correct),
        }
        tables["reliability"] = reliability_curve(confidence, correct)
    store.save(job.recipe, record=record, tables=tables, arrays={"correct": (("sample",), correct)})


def probe(job: Job, store: Store) -> None:
    found = Head.read(job.open(store, "head"))
    truth = codes_among(read_labels(job.open(store, "index")), found.classes)
    _, correct = _predictions(found, job.open(store, "rows"), np.arange(len(found.classes)), truth)
    store.save(job.recipe, record={"probe_accuracy": float(correct.mean())})


def _predictions(found: Head, rows: Artifact, allowed: Array, truth: Array) -> tuple[Array, Array]:
    """Each row's top probability among the allowed classes, and whether that class is right."""
    confidence, correct = np.empty(len(truth)), np.empty(len(truth), bool)
    for span, _, logits in found.blocks(rows):
        probabilities = softmax(logits[:, allowed], axis=1)
        confidence[span], correct[span] = (
            probabilities.max(1),
            allowed[probabilities.argmax(1)] == truth[span],
        )
    return confidence, correct
