"""The detectors that `export` picks when train has stray rows: the best ones, fitted again without those.

Each is stored as a rival, so it has its own scores and its own row in the leaderboard.
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.names import FUSED, INNER_LAYER, PLAIN, TRAIN, VAL, VARIANTS, beta_name
from farfield.detectors.registry import RIVALS
from farfield.geometry.devices import Device
from farfield.steps.analysis import DeviceRows, run_on_device
from farfield.steps.core.base import Job, Ref, RunContext, Step, unkeyed
from farfield.steps.core.outputs import Output, array
from farfield.steps.datasets import RowIndex
from farfield.steps.fits import Fit, StoredFit, fit_step, load_whitening
from farfield.steps.fused import add_fused_scores
from farfield.steps.heads import ProbeHead, StoredHead
from farfield.steps.rivals import RIVAL_PART, ScoreRival, add_built_in, save_scores
from farfield.steps.rows import Embedding, ModelGraph
from farfield.steps.scores import Scores, ScoresBySet
from farfield.steps.strays import FindStrays, Strays
from farfield.storage.store import Artifact
from farfield.study.schema import DetectorEntry
from farfield.study.summary import TrimmedFrom

if TYPE_CHECKING:
    from farfield.storage.zarrs import StoredArray

_STRAYS_AT_ONCE = 8192


class TrimmedRows(Embedding):
    """An embedding without some of its rows. It stores only their numbers, and reads through its parent."""

    dropped: Array = array("stray")

    @functools.cached_property
    def _stored(self) -> Artifact:
        return self.artifact.store.open(self.artifact.manifest.recipe.parents["rows"])

    def _array(self, name: str) -> "StoredArray":
        return self._stored.array(name).without(self.dropped)


class Trim(Step[TrimmedRows], name="trim"):
    """Leave the stray rows out of train's embedding, or out of its inner layer's."""

    rows: Ref[Embedding]
    strays: Ref[Strays]

    def run(self, ctx: RunContext) -> TrimmedRows:
        whole, dropped = ctx.load(self.rows), np.flatnonzero(ctx.load(self.strays).is_stray)
        return TrimmedRows(rows=whole.rows - len(dropped), width=whole.width, dropped=dropped)


class TrimIndex(Step[RowIndex], name="trim_index"):
    """Store the classes of the train rows that are no strays."""

    strays: Ref[Strays]
    index: Ref[RowIndex] = unkeyed()

    def run(self, ctx: RunContext) -> RowIndex:
        whole = ctx.load(self.index)
        codes = whole.codes[~ctx.load(self.strays).is_stray]
        return RowIndex(rows=len(codes), classes=whole.classes, skipped_count=0, codes=codes)


class FitTrimmed(Fit):
    """A fit without the strays. Its own class keeps it out of the sweep's pass over the whole of train.

    Where the fit to the `whole` of train is stored, the strays are subtracted from it if that is accurate.
    """

    per_beta = False
    saves_moments = False

    whole: Fit = unkeyed()
    strays: Ref[Strays] = unkeyed()

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        if left := [job for job in jobs if not run_on_device(_subtract_strays, job.step, ctx)]:
            super().run_batch(left, ctx)


def _subtract_strays(step: FitTrimmed, ctx: RunContext, _device: Device) -> bool:
    """Save the fit from the whole one and the strays' rows alone. Return False if it needs all rows."""
    from farfield.detectors.downdating import moments_without
    from farfield.detectors.gaussians import fit_gaussians, relative_cut
    from farfield.geometry.moments import Moments
    from farfield.geometry.radial import radial_map

    if step.whitening or step.shrinkage not in ("auto", "none", 0) or not ctx.store.has(step.whole.ref.key):
        return False
    codes, classes = ctx.load(step.whole.index).class_codes()
    strays, rows = np.flatnonzero(ctx.load(step.strays).is_stray), ctx.load(step.whole.rows).values
    removed = functools.reduce(
        Moments.merge,
        (
            Moments.of_block(radial_map(rows.take(strays[span]), step.beta), codes[strays[span]], classes)
            for span in spans(len(strays), _STRAYS_AT_ONCE)
        ),
    )
    fit = ctx.load(step.whole.ref).gaussians
    moments = moments_without(fit, np.bincount(codes, minlength=classes), removed)
    if moments is None or moments.is_small:
        return False
    ctx.save(
        step, StoredFit.of(fit_gaussians(moments, step.beta, 0.0, relative_cut(step.cut, moments.width)))
    )
    return True


class ScoreTrimmed(ScoreRival):
    """Score a set by one Mahalanobis variant of a fit without the strays."""

    fills_a_machine = True

    detector: str
    fit: Ref[StoredFit]
    whitening: Ref[StoredFit] | None = unkeyed()

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return model, self.fit, self.detector

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        run_on_device(_score_trimmed, jobs, ctx)


def _score_trimmed(jobs: Sequence[Job[ScoreTrimmed]], ctx: RunContext, device: Device) -> None:
    """Score and save sets by one fit, as the sweep does."""
    from farfield.detectors.sweep import SAMPLE_ROWS, SweepScorer

    first, embeddings = jobs[0].step, [ctx.load(job.step.rows) for job in jobs]
    whitening = load_whitening(first.whitening, ctx)
    rows = DeviceRows(embeddings, device, device.memory // 16, whitening, reuses_memory=True)
    scorer = SweepScorer([ctx.load(first.fit).gaussians], rows.sample(SAMPLE_ROWS), len(rows), device)
    scores = np.concatenate([scorer(block)[0].scores()[VARIANTS.index(first.detector)] for _, block in rows])
    for job, span in zip(jobs, rows.spans(), strict=True):
        save_scores(job, scores[span], ctx)


class Favourite(Output):
    source: str | None
    """The key of the best detector's scores of val, or None if no OOD set could be scored."""
    detector: str | None
    beta: float | None


class Shortlist(Step[Favourite], name="shortlist"):
    """Choose a model's best detector as `export` would, on the half of val that does not calibrate it."""

    metric: str
    id: Mapping[int, Ref[Scores]]
    ood: Mapping[tuple[int, int], Ref[Scores]]
    """By the numbers of the OOD set and of the scores in `id`."""

    def run(self, ctx: RunContext) -> Favourite:
        from farfield.detectors.recommendation import Candidate, choose, halves

        sides: dict[Candidate, tuple[Array, dict[str, Array]]] = {}
        favourites = {}
        for number, ref in self.id.items():
            ood = [ctx.load(of_set).by_detector() for (_, own), of_set in self.ood.items() if own == number]
            for place, (detector, beta, values) in enumerate(ctx.load(ref).by_detector()):
                candidate = Candidate("", detector or ref.key, beta if detector else None)
                choosing = values[halves(len(values))[0]] if len(values) > 1 else values
                sides[candidate] = choosing, {str(n): rows[place].values for n, rows in enumerate(ood)}
                favourites[candidate] = Favourite(source=ref.key, detector=detector, beta=candidate.beta)
        return favourites[choose(list(sides), sides.__getitem__, self.metric)]


@dataclass(frozen=True)
class DefaultDetector:
    """`fused` or else `md` at beta = 1, without strays: its train rows, and its scores of each set."""

    train: Ref[Embedding]
    scores: Mapping[str, Ref[Scores]]


def add_trimmed(
    model: ModelGraph,
    sweep: ScoresBySet,
    rivals: Mapping[str, ScoresBySet],
    entries: Sequence[DetectorEntry],
    head: Ref[StoredHead] | None,
) -> tuple[dict[str, ScoresBySet], DefaultDetector | None]:
    """Add the search for strays. If there are any, add the default and the best detector without them.

    `rivals` has the scores of `fused` and of the built-in `entries`. Returns the scores that were added, and
    the default detector, which is None until the search has run.
    """
    graph = model.graph
    search = model.add(FindStrays.of(model.train, model.train), TRAIN)
    if not (strays := graph.finished(search)):
        return {}, None
    if not strays.count:
        by_set, part = (rivals[FUSED], RIVAL_PART) if FUSED in rivals else (sweep, beta_name(1))
        return {}, DefaultDetector(model.train.rows, {name: parts[part] for name, parts in by_set.items()})
    wanted = [TrimmedFrom(FUSED, None) if FUSED in rivals else TrimmedFrom("md", 1.0)]
    if favourite := _add_shortlist(model, sweep, rivals):
        wanted.append(favourite)

    trimmed = _without_strays(model, search)
    by_name = {entry.name: entry for entry in entries}
    has_probe = any(head == job.step.ref for job in graph.jobs_of(ProbeHead))
    scores = {}
    for origin in dict.fromkeys(wanted):
        name = origin.trimmed_name
        if origin.beta is not None:
            scores[name] = _add_variant(model, trimmed, search, origin)
        elif origin.detector == FUSED:
            scores[name] = add_fused_scores(trimmed, name)
        else:
            needs = RIVALS[by_name[origin.detector].detector].needs
            if not (needs.train or (needs.logits and has_probe)):
                continue  # nothing of it is fitted on train
            own_head = trimmed.add(ProbeHead.on(trimmed.train), None, name) if has_probe else head
            entry = by_name[origin.detector].model_copy(update={"name": name})
            scores[name] = add_built_in(trimmed, entry, own_head if needs.logits else None)
        graph.trimmed[name] = origin
    default = {name: parts[RIVAL_PART] for name, parts in scores[wanted[0].trimmed_name].items()}
    return scores, DefaultDetector(trimmed.train.rows, default)


def _add_shortlist(
    model: ModelGraph, sweep: ScoresBySet, rivals: Mapping[str, ScoresBySet]
) -> TrimmedFrom | None:
    """Add the choice of the model's best detector, and return it once known. Names stay out of its key."""
    datasets = sorted(model.with_role("ood"), key=lambda name: model.sets[name].rows.key)
    if not datasets:
        return None
    columns: list[tuple[str | None, ScoresBySet, str]] = [(None, sweep, beta) for beta in sweep[VAL]]
    others = [(name, by_set, RIVAL_PART) for name, by_set in rivals.items()]
    columns += sorted(others, key=lambda column: column[1][VAL][RIVAL_PART].key)
    step = Shortlist(
        metric=model.inputs.study.metric,
        id={number: by_set[VAL][part] for number, (_, by_set, part) in enumerate(columns)},
        ood={
            (place, number): by_set[dataset][part]
            for place, dataset in enumerate(datasets)
            for number, (_, by_set, part) in enumerate(columns)
        },
    )
    if (favourite := model.graph.finished(model.add(step))) is None:
        return None
    names = (name for name, by_set, part in columns if by_set[VAL][part].key == favourite.source)
    return TrimmedFrom(favourite.detector or str(next(names)), favourite.beta)


def _without_strays(model: ModelGraph, strays: Ref[Strays]) -> ModelGraph:
    """Make the same model with a train set that lacks the strays."""
    train = model.train
    trimmed = dataclasses.replace(
        train,
        rows=model.add(Trim(rows=train.rows, strays=strays), TRAIN),
        inner=train.inner and model.add(Trim(rows=train.inner, strays=strays), TRAIN, INNER_LAYER),
        index=model.add(TrimIndex(strays=strays, index=train.index), TRAIN),
    )
    return dataclasses.replace(model, sets={**model.sets, TRAIN: trimmed})


def _add_variant(
    whole: ModelGraph, model: ModelGraph, strays: Ref[Strays], origin: TrimmedFrom
) -> ScoresBySet:
    """Add the fit and the scores of `md`, `rmd` or `mmd` at one beta. `model` is `whole` without strays."""

    def fit_at(beta: float, whitening: Ref[StoredFit] | None) -> Fit:
        return fit_step(
            FitTrimmed, model, beta, whitening, whole=fit_step(Fit, whole, beta, None), strays=strays
        )

    assert origin.beta is not None
    name, whitening = origin.trimmed_name, None
    if model.inputs.study.whiten_first:
        whitening = model.add(fit_at(0.0, None), TRAIN, f"{name} {PLAIN}")
    fit = model.add(fit_at(origin.beta, whitening), TRAIN, name)
    scores = {}
    for dataset, embedded in model.scored_sets.items():
        step = ScoreTrimmed(
            detector=origin.detector, arguments={}, rows=embedded.rows, fit=fit, whitening=whitening
        )
        scores[dataset] = {RIVAL_PART: model.add(step, dataset, name)}
    return scores
