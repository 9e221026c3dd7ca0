"""What the report opens with: the detector's mistakes on each set, and what is wrong with the data."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from farfield._utils.arrays import Array
from farfield._utils.names import TRAIN, VAL
from farfield.errors import NotComputedError
from farfield.query import Results
from farfield.query.audit import KINDS
from farfield.query.findings import is_audited, stored_findings
from farfield.query.pictures import Album
from farfield.report.detection import ShownScores, rates_by_class, shown_scores
from farfield.report.drawing import set_colour
from farfield.report.rendering import Tile
from farfield.steps.networks import Resolve

_MAX_PICTURES = 8  # of each set, or each kind of finding
_MAX_CLASSES = 10


@dataclass(frozen=True)
class SetMistakes:
    """The wrong verdicts on one set: flags on val, or misses on an OOD set."""

    dataset: str
    colour: str
    wrong: int
    images: int
    worst: list[tuple[Tile, float]]
    """The most confident mistakes, each with its score."""
    rates: pd.DataFrame
    """The first rows of `rates_by_class`."""
    classes: int

    @property
    def rate(self) -> float:
        return self.wrong / self.images


@dataclass(frozen=True)
class Mistakes:
    """How one detector does at the threshold that keeps 95% of val. The worst OOD set comes first."""

    shown: ShownScores
    flagged: SetMistakes
    missed: list[SetMistakes]
    table: list[list[str]]
    has_images: bool
    """False for precomputed embeddings."""

    @property
    def lacks_pictures(self) -> bool:
        """Check whether there are mistakes on images, none of which could be read."""
        worst = [tile for one_set in (self.flagged, *self.missed) for tile, _ in one_set.worst]
        return self.has_images and bool(worst) and not any(tile.source for tile in worst)

    @property
    def caught(self) -> float:
        """Average the share of flagged images over the OOD sets."""
        return 1 - float(np.mean([one_set.rate for one_set in self.missed]))


@dataclass(frozen=True)
class DataProblems:
    """The counts of the checks that are stored, and each kind's most suspect images with their sets."""

    model: str
    is_audited: bool
    counts: list[list[str]]
    examples: dict[str, list[tuple[Tile, str]]]
    left_out: list[str]


def mistakes(results: Results, *, pictures: bool) -> Mistakes | None:
    """Collect the mistakes of the detector to deploy. A thinned run has no scores left, and gives None."""
    try:
        shown = shown_scores(results)
    except NotComputedError:
        return None
    album = Album(results, shown.model, pictures=pictures)

    def of_set(dataset: str, scores: Array) -> SetMistakes:
        is_wrong = scores < shown.threshold if dataset == VAL else scores >= shown.threshold
        order = np.argsort(scores if dataset == VAL else -scores, kind="stable")
        rows = order[is_wrong[order]][:_MAX_PICTURES]
        worst = list(zip(_tiles(album, dataset, rows), scores[rows], strict=True))
        rates = rates_by_class(results, shown.model, dataset, is_wrong)
        counts = int(is_wrong.sum()), len(scores)
        return SetMistakes(
            dataset, set_colour(results, dataset), *counts, worst, rates[:_MAX_CLASSES], len(rates)
        )

    missed = sorted((of_set(*item) for item in shown.ood_scores.items()), key=lambda one_set: -one_set.rate)
    table, has_images = _set_table(results, shown, missed), bool(results.view.entry(Resolve, shown.model))
    return Mistakes(shown, of_set(VAL, shown.id_scores), missed, table, has_images)


def _set_table(results: Results, shown: ShownScores, missed: list[SetMistakes]) -> list[list[str]]:
    """Lay out each OOD set's share of misses, with its interval, and its AUROC."""
    table = results.intervals()
    table = table[(table["model"] == shown.model) & (table["detector"] == shown.detector)]
    if shown.beta is not None:
        table = table[table["beta"] == shown.beta]
    figures = table.set_index("dataset").to_dict("index")
    lines = [["OOD set", "missed (95% interval)", "AUROC"]]
    for one_set in (one_set for one_set in missed if one_set.dataset in figures):  # a step may have failed
        own = figures[one_set.dataset]
        low, high, rate = 100 * own["fpr95_low"], 100 * own["fpr95_high"], f"{one_set.rate:.0%}"
        # If no resample has a miss, the bootstrap says nothing of how rare misses are.
        cell = f"{rate} ({low:.0f} to {high:.0f})" if low < high else f"{rate} of {one_set.images:,}"
        lines.append([one_set.dataset, cell, f"{own['auroc']:.3f}"])
    return lines


def data_problems(results: Results, *, pictures: bool) -> DataProblems | None:
    """Collect what an audit of the run's data found, or without one, what the run itself found."""
    view, recommended = results.view, results.recommendation().model
    try:
        models = dict.fromkeys([recommended, *results.ranking()["model"]])
        audited = next((model for model in models if is_audited(view, model)), None)
        findings = stored_findings(view, audited or recommended)
    except NotComputedError:  # a thinned run
        return None
    album = Album(results, audited or recommended, pictures=pictures)
    counts = [["", TRAIN, VAL]]
    examples: dict[str, list[tuple[Tile, str]]] = {}
    for kind, title in KINDS.items():
        of_kind = {finding.dataset: finding.rows for finding in findings if finding.kind == kind}
        if of_kind:
            counts.append(
                [
                    title,
                    *(
                        f"{len(of_kind[name]):,}" if name in of_kind else "\N{EN DASH}"
                        for name in (TRAIN, VAL)
                    ),
                ]
            )
        room = _MAX_PICTURES
        for dataset, rows in of_kind.items():
            if len(shown := rows[:room]):
                examples.setdefault(title, []).extend(
                    (tile, dataset) for tile in _tiles(album, dataset, shown)
                )
                room -= len(shown)
    readings = [reading for reading in view.summary.readings if reading.dataset in (TRAIN, VAL)]
    left_out = [f"{reading.dataset}: {item}" for reading in readings for item in reading.left_out]
    return DataProblems(
        audited or recommended, bool(audited), counts, examples, list(dict.fromkeys(left_out))
    )


def _tiles(album: Album, dataset: str, rows: Array) -> list[Tile]:
    return [
        Tile(name, None, label, source) for label, name, source in album.samples(dataset, rows).to_numpy()
    ]
