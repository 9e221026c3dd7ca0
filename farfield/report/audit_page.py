"""An audit's page: the counts, and then each kind's images from the most suspect down."""

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from farfield.errors import FarfieldError
from farfield.features.data.decoding import picture, read_bytes
from farfield.features.data.labels import Labels
from farfield.features.data.listing import Listing
from farfield.query.audit import KINDS, Audit
from farfield.report.rendering import Reviewing, Tile, tiles, write_page
from farfield.writing import Destination

_MAX_CASES = 200  # of each kind
_MAX_MEMBERS = 50  # of a group of duplicates

Sample = tuple[str, int]
"""A data set's name, and a row's number in it."""


@dataclass(frozen=True)
class _Case:
    """One finding: its images, and another to compare them with."""

    dataset: str
    score: float
    images: list[Tile]
    other: Tile | None = None
    suggested: str | None = None
    hidden: int = 0
    """How many more images its group has."""
    left_out: bool = False
    """Whether it is an exact copy, which the study has already left out."""


def write_audit_page(
    audit: Audit,
    name: str,
    destination: Destination,
    sources: Mapping[str, Listing | str],
    store: str,
    *,
    pictures: bool,
) -> None:
    """Write the page. `sources` has each set's images, or any file of its precomputed rows."""
    samples = audit.samples.set_index(["dataset", "sample"])

    def tile(dataset: str, sample: int) -> Tile:
        row = samples.loc[[(dataset, sample)]]
        row = row.assign(path=row["path"].iloc[0] or f"row {sample}")
        if isinstance(source := sources.get(dataset), Listing):
            one_image = source.take(slice(sample, sample + 1))
            return tiles(row.assign(file=source.location(sample)), one_image, pictures=pictures)[0]
        return tiles(row.assign(file=source and f"{source}/{sample}"), None)[0]

    flagged = {str(kind): rows for kind, rows in audit.flagged.groupby("issue")}
    examples = {label: tile(*sample) for label, sample in _typical_samples(audit).items()}
    cases: dict[str, list[_Case]] = {kind: [] for kind in KINDS if kind in set(audit.issues["issue"])}
    totals = {kind: len(rows) for kind, rows in flagged.items()}
    for kind, rows in flagged.items():
        if kind == "duplicate":
            groups = rows.groupby(["dataset", "group"], sort=False)
            totals[kind] = groups.ngroups
            for _, members in itertools.islice(groups, _MAX_CASES):
                dataset, score = members[["dataset", "score"]].iloc[0]
                numbers = members["sample"].tolist()[:_MAX_MEMBERS]
                if isinstance(source := sources.get(dataset), Listing):
                    numbers.sort(key=functools.partial(_detail, source), reverse=True)
                shown = [tile(dataset, number) for number in numbers]
                cases[kind].append(_Case(dataset, score, shown, hidden=len(members) - len(shown)))
            continue
        for row in rows.head(_MAX_CASES).to_dict("records"):
            other = examples.get(row["suggested_label"])
            if kind == "leak" and pd.notna(row["other_sample"]):
                other = tile(row["other_dataset"], row["other_sample"])
            left_out = pd.isna(row["sample"]) or (row["dataset"], row["sample"]) not in samples.index
            if left_out:
                image = Tile(
                    row["path"] or f"row {row['sample']}", None, row["label"], other.source if other else None
                )
            else:
                image = tile(row["dataset"], row["sample"])
            cases[kind].append(
                _Case(row["dataset"], row["score"], [image], other, row["suggested_label"], left_out=left_out)
            )
    review = Reviewing(store, Labels.of(audit.samples["label"].to_numpy()).names)
    counts = audit.count_cells()
    write_page(
        "audit.html", destination, review, audit=audit, name=name, counts=counts, cases=cases, totals=totals
    )


def _detail(listing: Listing, row: int) -> tuple[int, int]:
    """Count an image's pixels and bytes. Of a group of copies, the original usually has the most."""
    one_image = listing.take(slice(row, row + 1))
    try:
        _, data = next(read_bytes(one_image))
        return math.prod(picture(one_image, 0, data).size), len(data)
    except FarfieldError:
        return 0, 0


def _typical_samples(audit: Audit) -> dict[str, Sample]:
    """Choose the least unusual image of each class that the page suggests, among those without a flag."""
    suggested = set(audit.flagged["suggested_label"].dropna().head(_MAX_CASES))
    issues = audit.issues
    doubted = pd.MultiIndex.from_frame(audit.flagged.query("issue == 'label'")[["dataset", "sample"]])
    usual = issues[
        (issues["issue"] == "outlier") & issues["label"].isin(suggested) & issues["sample"].notna()
    ]
    usual = usual[~pd.MultiIndex.from_frame(usual[["dataset", "sample"]]).isin(doubted)]
    best = usual.drop_duplicates("label", keep="last")
    return {
        label: (dataset, sample) for label, dataset, sample in best[["label", "dataset", "sample"]].to_numpy()
    }
