"""What reviews add to the graph: a record of their images, and the classes of those that join train."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_json
from farfield._utils.names import TRAIN
from farfield.features.data.labels import Labels
from farfield.steps.core.base import Ref, RunContext, Step, unkeyed
from farfield.steps.core.graph import Graph
from farfield.steps.core.outputs import Output, array, file
from farfield.steps.rows import Embedding
from farfield.study.inputs import StudyInputs
from farfield.study.reviewed_images import REVIEWS_FILE, REVIEWS_STEP, record_of


class ReviewRecord(Output):
    lines: bytes = file(name=REVIEWS_FILE)

    @property
    def digests(self) -> set[bytes]:
        """Return the digests of all the reviewed images, whatever their verdicts."""
        return {bytes.fromhex(line[-1]) for line in json.loads(self.lines)}


class RecordReviews(Step[ReviewRecord], name=REVIEWS_STEP):
    """Store which image each review meant, so that later runs know it when its file is gone or replaced."""

    cause_when_new = "the reviews changed"

    reviews: str
    lines: Sequence[Sequence[str | None]] = unkeyed()

    def run(self, ctx: RunContext) -> ReviewRecord:
        return ReviewRecord(lines=json.dumps(self.lines).encode())


def add_review_record(graph: Graph, inputs: StudyInputs) -> None:
    if lines := [record_of(sample.review, inputs.study.folder) for sample in inputs.reviewed.found.samples]:
        graph.add(RecordReviews(reviews=digest_json(lines), lines=lines))


class CompletedClasses(Output):
    codes: Array = array("sample", name="class")


class NearestClasses(Step[CompletedClasses], name="nearest_class"):
    """Give each train row without a class the nearest one, by `md` at beta = 1 on the rows that have one."""

    cause_when_new = "the reviews changed"

    shrinkage: str | float
    cut: str | float
    labels: str
    rows: Ref[Embedding]
    given: Labels = unkeyed()

    def run(self, ctx: RunContext) -> CompletedClasses:
        from farfield.detectors.gaussians import Scorer, fit_at

        rows, codes = ctx.load(self.rows), self.given.codes.copy()

        def labelled_blocks() -> Iterator[tuple[Array, Array]]:
            for span, block in rows.blocks():
                if (is_labelled := codes[span] >= 0).any():
                    yield block[is_labelled], codes[span][is_labelled]

        fit = fit_at(1.0, labelled_blocks, len(self.given.names), self.shrinkage, self.cut)
        unlabelled = np.flatnonzero(codes < 0)
        codes[unlabelled] = Scorer(fit)(rows.values.take(unlabelled)).nearest
        return CompletedClasses(codes=codes)


def add_nearest_classes(
    graph: Graph, inputs: StudyInputs, model: str, rows: Ref[Embedding], labels: Labels
) -> Labels | None:
    """Complete the labels of a model's train set. Return None while that awaits `nearest_class`."""
    if not labels.names or (labels.codes >= 0).all():
        return labels
    study = inputs.study
    step = NearestClasses(
        shrinkage=study.shrinkage, cut=study.cut, labels=labels.digest, rows=rows, given=labels
    )
    if (completed := graph.finished(graph.add(step, model, TRAIN))) is None:
        graph.waiting[model] = [step.ref]
        return None
    return replace(labels, codes=completed.codes)
