"""`explain`: the groups among a monitor's unusual images, and what changed in how the images look."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from farfield._utils.arrays import Array
from farfield._utils.display import html_view
from farfield.errors import InputError, pluralise, require_known
from farfield.evaluation.grouping import RowGroup, group_rows
from farfield.evaluation.sequence import Sample
from farfield.monitoring.appearance import describe_appearance
from farfield.monitoring.history import has_rows
from farfield.monitoring.result import Monitoring
from farfield.monitoring.watch import Watch, WatchOptions

_UNUSUAL = 0.2  # the share of ID images that score low enough to be grouped
_MAX_IMAGES = 2000  # recent ones, and as many quiet ones
_MAX_QUIET_BATCHES = 14
_MAX_GROUPS, _MIN_GROUP_IMAGES = 12, 3
_COLUMNS = ["group", "batch", "path", "score", "is_ood", "nearest_class", "digest"]


@dataclass(frozen=True)
class ImageGroup:
    """One group. `nearest_class` is the commonest among its images, which `first_batch` has the first of."""

    group: int
    images: int
    flagged: int
    first_batch: str
    nearest_class: str | None
    is_new: bool
    """Whether the quiet batches and the reference hold far fewer such images."""
    text: str


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` returns.

    `groups` has a row for each image, with its `group`, `batch`, `path` within the batch, `score`, `is_ood`,
    `nearest_class` and `digest`. Group 0 is the most telling, and its most typical images come first.
    `summary` describes each group. `changes` compares brightness, sharpness, colour and size.
    """

    monitoring: Monitoring
    since: str
    groups: pd.DataFrame
    summary: Sequence[ImageGroup]
    changes: pd.DataFrame

    def __repr__(self) -> str:
        return f"<Explanation of {self.monitoring.history.name}: {self.headline}>"

    def _repr_html_(self) -> str:
        tables = {"Groups": pd.DataFrame(map(vars, self.summary))}
        return html_view(self.headline, [self.appearance], tables, [".groups", ".changes"])

    @property
    def headline(self) -> str:
        if new := [group for group in self.summary if group.is_new]:
            images = pluralise(sum(group.images for group in new), "image")
            return f"Since {self.since}, {images} form {pluralise(len(new), 'new group')}"
        return f"Since {self.since}, no group of images stands out as new"

    @property
    def appearance(self) -> str:
        """Say what changed in brightness, sharpness, colour and size."""
        return describe_appearance(self.changes)

    def record(self) -> dict[str, object]:
        """Return what `farfield explain --json` prints."""
        images = self.groups.drop(columns="digest").astype(object)
        return {
            "since": self.since,
            "summary": list(map(dataclasses.asdict, self.summary)),
            "changes": self.changes.to_dict("records"),
            "groups": images.where(images.notna(), None).to_dict("records"),
        }


def explain(
    detector: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    store: str | os.PathLike[str] = "store",
    *,
    since: str | None = None,
    page: str | os.PathLike[str] | None = None,
    level: float = 0.01,
    name: str | None = None,
    trust_code: bool = False,
    pictures: bool = True,
) -> Explanation:
    """Group the unusual images of monitored batches, and say what changed. Nothing is embedded or stored.

    Parameters
    ----------
    detector, folder, store, level, name, trust_code, pictures
        As they were given to `farfield.monitor`.
    since
        The first batch to explain. The default is where the latest run of alarms began, or else the last 7.
    page
        An HTML file to write, with a contact sheet for each group.

    Examples
    --------
    >>> groups = farfield.explain("detector", "incoming", since="2026-03-09").groups  # doctest: +SKIP
    >>> groups.query("group == 0")[["batch", "path"]]  # doctest: +SKIP
    """
    watch = Watch(
        WatchOptions(
            detector, folder, store, page, level, name=name, trust_code=trust_code, pictures=pictures
        )
    )
    result = watch.review()
    if not result.batches:
        raise InputError(
            f"{watch.history.store.location} has no history of {watch.history.name} for this detector. Run "
            "`farfield monitor` first, or give its --store and --name."
        )
    since = result.trouble_began if since is None else str(since)
    require_known("batch", since, result.stored)
    names = list(result.stored)
    recent = names[names.index(since) :]
    quiet = [name for name in result.quiet if name not in recent] or result.quiet
    table, summary = _find_groups(result, recent, quiet)
    explanation = Explanation(result, since, table, summary, result.appearance_since(since))
    if watch.page:
        from farfield.report.explain_page import write_explain_page

        write_explain_page(explanation, watch.page, pictures=pictures)
    return explanation


def _unusual_images(result: Monitoring, names: Sequence[str]) -> pd.DataFrame:
    """Tabulate these batches' unusual images. The index has their rows within each batch."""
    tables = {name: result.stored[name].verdicts for name in names if has_rows(result.stored[name])}
    unusual = [
        table[table["is_ood"] | (table["p_value"] <= _UNUSUAL)].assign(batch=name)
        for name, table in tables.items()
    ]
    return pd.concat(unusual) if unusual else pd.DataFrame(columns=[*_COLUMNS[1:], "p_value"])


def _rows_of(result: Monitoring, images: pd.DataFrame) -> Array:
    rows = np.zeros((len(images), result.sampler.detector.card.width), np.float32)
    for name in images["batch"].unique():
        own = (images["batch"] == name).to_numpy()
        rows[own] = result.sampler.of_rows(result.stored[name], images[own]).rows
    return rows


def _find_groups(
    result: Monitoring, recent: Sequence[str], quiet: Sequence[str]
) -> tuple[pd.DataFrame, list[ImageGroup]]:
    quiet = quiet[-_MAX_QUIET_BATCHES:]
    images = _unusual_images(result, recent).sort_values("score", kind="stable", na_position="first")
    distinct = images.drop_duplicates("digest")[:_MAX_IMAGES]
    if not len(distinct):
        return pd.DataFrame(columns=_COLUMNS), []
    rows, limit = _rows_of(result, distinct), np.nan_to_num(distinct["score"].max(), nan=-np.inf)
    limit = limit if len(distinct) == _MAX_IMAGES else np.inf

    before = _unusual_images(result, quiet).drop_duplicates("digest")
    before = before[before["score"] <= limit]
    quiet_rows, quiet_count = [_rows_of(result, before)], sum(result.stored[name].images for name in quiet)
    # Without a reference, the scale of distances comes from a batch.
    scale = result.sampler.reference or result.sampler.of_batch(
        result.stored[(quiet or distinct["batch"].tolist())[-1]]
    )
    if reference := result.sampler.reference:
        lowest = np.quantile(result.sampler.detector.threshold.scores, _UNUSUAL)
        quiet_rows.append(reference.rows[reference.scores <= min(lowest, limit)])
        quiet_count += len(reference)
    baseline = np.concatenate(quiet_rows)
    kept = np.random.default_rng(0).permutation(len(baseline))[:_MAX_IMAGES]
    quiet_share = len(kept) / len(baseline) if len(kept) else 1
    ratio = sum(result.stored[name].images for name in recent) / max(1, quiet_count * quiet_share)
    found = group_rows(rows, baseline[kept], ratio, scale.burst_radius, _class_distances(scale))

    # Of a group that is not new, only the flagged images are worth a look.
    is_flagged = distinct["is_ood"].to_numpy(bool)
    found = [
        item if item.is_new else dataclasses.replace(item, rows=item.rows[is_flagged[item.rows]])
        for item in found
    ]
    found = [group for group in found if len(group.rows) >= _MIN_GROUP_IMAGES][:_MAX_GROUPS]
    members = [
        group.rows[np.argsort(-rows[group.rows] @ rows[group.rows].mean(0), kind="stable")] for group in found
    ]
    rest = np.setdiff1d(np.flatnonzero(is_flagged), np.concatenate([np.zeros(0, int), *members]))
    tables, summary = [], []
    for number, (own, group) in enumerate([*zip(members, found, strict=True), (rest, None)]):
        if len(own):
            tables.append(distinct.iloc[own][["digest"]].merge(images, on="digest").assign(group=number))
            summary.append(_describe(number, tables[-1], group, recent))
    table = pd.concat(tables, ignore_index=True)[_COLUMNS] if tables else pd.DataFrame(columns=_COLUMNS)
    return table, summary


def _class_distances(sample: Sample) -> Array:
    """Measure the cosine distance of each pair of images of one class."""
    same = np.triu(sample.classes[:, None] == sample.classes, 1)
    return np.asarray(1 - (sample.rows @ sample.rows.T)[same]) if same.any() else np.zeros(1)


def _describe(number: int, images: pd.DataFrame, group: RowGroup | None, recent: Sequence[str]) -> ImageGroup:
    counts = images["batch"].value_counts()
    # A stray image or two before the group arrived does not date it.
    first = next(
        name for name in recent if counts.get(name, 0) >= (counts.max() / 4 if group and group.is_new else 1)
    )
    classes = images["nearest_class"].dropna().mode()
    nearest = str(classes.iloc[0]) if len(classes) else None
    if group is None:
        text = "The other flagged images. They need not resemble each other."
    elif group.scenes == 1:
        text = "Frames of one scene, which count once."
    elif group.is_new:
        usual = f"about {group.expected:,.0f}" if group.expected >= 1 else "none"
        text = f"New: they resemble each other, and at the usual rate {usual} would have come."
    else:
        text = "Flagged images that are alike, in numbers that chance can account for."
    is_new = bool(group and group.is_new)
    return ImageGroup(number, len(images), int(images["is_ood"].sum()), first, nearest, is_new, text)
