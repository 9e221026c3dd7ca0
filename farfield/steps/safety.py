"""The safety evaluation: accuracy, calibration, probes on other tasks, and the sensitivity curves."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.names import VAL
from farfield.features.backbone import Backbone
from farfield.features.data.listing import Listing
from farfield.steps.core.base import Job, Ref, RunContext, Step, unkeyed
from farfield.steps.core.outputs import Output, array, table
from farfield.steps.datasets import RowIndex, codes_among
from farfield.steps.embedding.planner import Embed
from farfield.steps.fits import Fits, StoredFit
from farfield.steps.heads import ProbeHead, StoredHead
from farfield.steps.networks import NETWORK_LOCK
from farfield.steps.rows import Embedding, ModelGraph

if TYPE_CHECKING:
    import pandas as pd

_SENSITIVITY_IMAGES = 100


class Predictions(Output):
    source: str
    accuracy: float
    nearest_class_accuracy: float | None = None
    smooth_ece: float | None = None
    correct: Array = array("sample")
    reliability: "pd.DataFrame | None" = table(default=None)


class Accuracy(Step[Predictions], name="accuracy"):
    """Measure accuracy by the `head` if there is one, and by the nearest class of `fit`.

    A shifted set is judged among its own classes alone, as ImageNet-R and -A are.
    """

    labels: str
    own_classes_only: bool
    rows: Ref[Embedding]
    head: Ref[StoredHead] | None
    fit: Ref[StoredFit] | None
    index: Ref[RowIndex] = unkeyed()
    train_index: Ref[RowIndex] = unkeyed()

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return model, (dataset or "").partition("/")[0]  # a hundred corruptions need not be a hundred tasks

    def run(self, ctx: RunContext) -> Predictions:
        from farfield.detectors.sweep import SAMPLE_ROWS, SweepScorer
        from farfield.evaluation.calibration import reliability_curve, smooth_ece

        classes, embedding = ctx.load(self.train_index).classes, ctx.load(self.rows)
        truth = codes_among(ctx.load(self.index).labels, classes)
        allowed = np.unique(truth)
        if not self.own_classes_only or len(allowed) < 2:
            allowed = np.arange(len(classes))
        by_nearest = None
        if self.fit:
            fit = ctx.load(self.fit).gaussians
            fit = dataclasses.replace(fit, centres=fit.centres[allowed])
            scorer = SweepScorer([fit], embedding.values[:SAMPLE_ROWS], embedding.rows)
            nearest = np.concatenate([scorer(block)[0].nearest for _, block in embedding.blocks()])
            correct = allowed[nearest] == truth
            by_nearest = float(correct.mean())
        if (head := ctx.load(self.head)) is None:
            accuracy = float(correct.mean())
            return Predictions(
                source="nearest class", accuracy=accuracy, nearest_class_accuracy=accuracy, correct=correct
            )
        confidence, correct = _classify(head, embedding, allowed, truth)
        return Predictions(
            source=head.source,
            accuracy=float(correct.mean()),
            nearest_class_accuracy=by_nearest,
            smooth_ece=smooth_ece(confidence, correct),
            correct=correct,
            reliability=reliability_curve(confidence, correct),
        )


def _classify(head: StoredHead, embedding: Embedding, allowed: Array, truth: Array) -> tuple[Array, Array]:
    """Find each row's top probability among the allowed classes, and whether that class is right."""
    from scipy.special import softmax

    confidence, correct = np.empty(len(truth)), np.empty(len(truth), bool)
    for span, _, logits in head.blocks(embedding):
        probabilities = softmax(logits[:, allowed], axis=1)
        confidence[span] = probabilities.max(1)
        correct[span] = allowed[probabilities.argmax(1)] == truth[span]
    return confidence, correct


def add_accuracy(model: ModelGraph, fitted: Fits, head: Ref[StoredHead] | None) -> None:
    for name, embedded in model.with_role("val", "shifted").items():
        if embedded.labels.names and len(model.train.labels.names) > 1:
            step = Accuracy(
                labels=embedded.labels.digest,
                own_classes_only=embedded.info.role == "shifted",
                rows=embedded.rows,
                head=head,
                fit=fitted.plain.fit if name == VAL or not head else None,
                index=embedded.index,
                train_index=model.train.index,
            )
            model.add(step, name)


class ProbeResult(Output):
    probe_accuracy: float


class MeasureProbe(Step[ProbeResult], name="probe"):
    """Measure a linear probe's accuracy on a test set of its task."""

    labels: str
    rows: Ref[Embedding]
    head: Ref[StoredHead]
    index: Ref[RowIndex] = unkeyed()

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return model, self.head

    def run(self, ctx: RunContext) -> ProbeResult:
        head = ctx.load(self.head)
        truth = codes_among(ctx.load(self.index).labels, head.classes)
        _, correct = _classify(head, ctx.load(self.rows), np.arange(len(head.classes)), truth)
        return ProbeResult(probe_accuracy=float(correct.mean()))


def add_probes(model: ModelGraph) -> None:
    for train_name, train in model.with_role("probe_train").items():
        head = model.add(ProbeHead.on(train), train_name)
        for name, test in model.with_role("probe_test").items():
            if test.info.family == train.info.family:
                model.add(
                    MeasureProbe(labels=test.labels.digest, rows=test.rows, head=head, index=test.index), name
                )


class SensitivityCurves(Output):
    sensitivity: "pd.DataFrame" = table()


class Sensitivity(Step[SensitivityCurves], name="sensitivity"):
    """Measure entropy and accuracy as noisy val images are pushed in random directions."""

    exclusive = "network"

    extractor: str
    images: str
    labels: str
    head: Ref[StoredHead]
    backbone: Backbone = unkeyed()
    listing: Listing = unkeyed()

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        from farfield.geometry.dimension import sample_rows

        for job in jobs:
            sample = job.step.listing.take(sample_rows(len(job.step.listing), _SENSITIVITY_IMAGES))
            step = dataclasses.replace(job.step, listing=sample.replace(corruption=("gaussian_noise", 5)))
            ctx.save(step, ctx.workers.call(cls.run, step, ctx, gpu=True))

    def run(self, ctx: RunContext) -> SensitivityCurves:
        import torch

        from farfield.anchoring.anchored import sensitivity
        from farfield.features.data.decoding import picture, read_bytes
        from farfield.features.extraction.devices import choose_device
        from farfield.features.extraction.extractor import Extractor

        listing, head = self.listing, ctx.load(self.head)
        with NETWORK_LOCK:
            network = self.backbone.load()
        first_anchor = dataclasses.replace(network, views=lambda images: network.views(images)[:1])
        extractor = Extractor(
            first_anchor, self.backbone.features, choose_device(ctx.compute.device), freeze=True
        )
        images = torch.stack(
            [network.transform(picture(listing, *item)) for item in sorted(read_bytes(listing))]
        )
        weight, bias = torch.tensor(head.weight).float(), torch.tensor(head.bias).float()
        targets = torch.from_numpy(codes_among(listing.classes, head.classes))
        curves = sensitivity(lambda batch: extractor.run(batch)[0].cpu() @ weight.T + bias, images, targets)
        return SensitivityCurves(sensitivity=curves)


def add_sensitivity(model: ModelGraph, head: Ref[StoredHead] | None) -> None:
    """Add the curves if the study asks for them, and the model has a network, a head and val labels."""
    if not model.inputs.study.sensitivity:
        return
    if not (head and model.val.labels.names and model.resolved):
        model.graph.notes.append(
            f"{model.name}: `sensitivity` is left out, since it needs a network, a head and labels on val."
        )
        return
    for embed in [job.step for job in model.graph.jobs_of(Embed) if job.slot[1:] == (model.name, VAL, None)]:
        step = Sensitivity(
            extractor=embed.extractor,
            images=embed.images,
            labels=model.val.labels.digest,
            head=head,
            backbone=embed.backbone,
            listing=embed.listing,
        )
        model.add(step, VAL)
