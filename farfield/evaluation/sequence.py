"""Testing a sequence of batches for drift, each against a reference and the quiet batches before it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_json
from farfield.evaluation.drift import DriftTest
from farfield.evaluation.neighbourhoods import Neighbourhoods
from farfield.evaluation.permutation import Permutations, Strongest
from farfield.geometry.radial import radial_map

VERSION = 1
"""Enters the keys of cached results. Raise it when a result changes."""

Sign = Literal["gross", "count", "group", "same group", "tail", "shift"]
COUNT_SHARE, COUNT_SHARE_WITHOUT_REFERENCE = 0.1, 0.55
"""The count test's share of the level. The permutation tests divide the rest by `LEVEL_SHARES`."""
LEVEL_SHARES: Mapping[Sign, float] = {"group": 0.5, "same group": 0.1, "tail": 0.1, "shift": 0.3}
MAX_BATCH_IMAGES = 2048
MIN_GROSS_IMAGES = 10
MIN_CLASS_ROWS = 5
"""A class with fewer reference rows is left to the count test."""

_WINDOWS = (1, 2, 3, 5, 8)
_MAX_QUIET_BATCHES, _MAX_QUIET_IMAGES = 13, 6000
_MAX_UNUSUAL = 1200  # of the lower half of scores, among which groups are sought
_CENTRE_SHARE, _TAIL_SHARES = 0.3, (0.05, 0.2)  # of those
_BURST_RADIUS = 0.3  # of the usual distance from an image to its nearest
_GROUP_MEMORY = 7  # batches
_TOO_GOOD = 0.001


@dataclass(frozen=True, eq=False)
class Sample:
    """Images of one batch, or of the reference.

    `rows` (N, d) have length 1, and `classes` (N,) number the nearest classes from 0. Of near copies, the one
    with the lowest of `lots` (N,) counts. Those are random numbers that an image keeps in every batch.
    """

    rows: Array
    scores: Array
    classes: Array
    lots: Array
    whole: tuple[Array, Array] | None = None
    """The scores and classes of all the batch's images, if these are only some. The count test uses them."""

    @classmethod
    def of(cls, rows: Array, scores: Array, classes: Array, lots: Array) -> Self:
        """Scale the rows to length 1, and let a score of NaN be the lowest."""
        scores = np.where(np.isnan(scores), -np.inf, scores)
        return cls(radial_map(rows, 1).astype(np.float32), scores, classes, lots)

    def __len__(self) -> int:
        return len(self.scores)

    @functools.cached_property
    def burst_radius(self) -> float:
        """Choose the cosine distance under which two images such as these are frames of one scene."""
        if len(self) < 2:
            return 0.0
        similarities = self.rows @ self.rows.T
        np.fill_diagonal(similarities, -1)
        return _BURST_RADIUS * float(np.median(1 - similarities.max(1)))


@dataclass(frozen=True)
class Finding:
    """One sign of drift, which rests on the images of `batches`: their places in the sequence, in order.

    `images` of those show the sign, where about `expected` would. For a group, `members` has the place and
    the row of each, and `since` the place at which the group was first seen.
    """

    sign: Sign
    batches: Sequence[int]
    since: int
    images: int
    expected: float = 0.0
    members: Sequence[Sequence[int]] = ()


@dataclass(frozen=True)
class Assessment:
    """What the tests found in a batch. Of its `images` that were tested, `scenes` are no near copies."""

    findings: Sequence[Finding]
    images: int
    scenes: int
    comparable: bool
    """False if it scores so well that later batches must not be held to it, as train images do."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**{**fields, "findings": [Finding(**item) for item in fields["findings"]]})


@dataclass(frozen=True)
class _Pool:
    """The distinct images of a test. `places` is -1 for the reference, and `numbers` are rows of samples."""

    sample: Sample
    places: Array
    numbers: Array
    ages: Array


class SequenceTest:
    """Tests batches in turn. A batch's result depends only on it and on those before it.

    Parameters
    ----------
    count_test
        The test of flagged counts. Its `level` is shared among all tests, and its `min_share` is not applied.
    calibration
        The ID scores (n,) that set the threshold, in ascending order.
    reference
        Returns ID images that the fit has not seen, or None. It is called only if there is work to do.
    load
        Returns the sample of the batch at a place in the sequence, with each image once.
    cache
        Results as JSON, by keys that cover all that they depend on but `calibration` and `reference`. New
        ones are added. `used` lists the keys that this sequence needed.
    """

    def __init__(
        self,
        count_test: DriftTest,
        calibration: Array,
        reference: Callable[[], Sample | None],
        load: Callable[[int], Sample],
        cache: MutableMapping[str, Any] | None = None,
    ) -> None:
        self._count_test = dataclasses.replace(count_test, min_share=0.0)
        self._calibration, self._reference = calibration, functools.cache(reference)
        self._load = functools.lru_cache(2 * _MAX_QUIET_BATCHES)(load)
        self._copies = functools.lru_cache((_MAX_QUIET_BATCHES + 2) ** 2)(self._find_copies)
        self._cache = {} if cache is None else cache
        self._keys: dict[int, str] = {}
        self._sizes: dict[int, int] = {}
        self._group: Finding | None = None
        self.quiet: list[int] = []
        """The places of the batches in which nothing was found, then or later."""
        self.used: list[str] = []

    def add(self, place: int, key: str) -> Assessment:
        """Test the next batch. `key` identifies its images, and `place` must exceed the earlier ones."""
        self._keys[place] = key
        recent = self.quiet[-_MAX_QUIET_BATCHES:]
        while sum(self._sizes[earlier] for earlier in recent) > _MAX_QUIET_IMAGES:
            recent = recent[1:]
        group = self._group if self._group and place - self._group.batches[-1] <= _GROUP_MEMORY else None
        inputs = [(at, self._keys[at]) for at in (*recent, place, *(group.batches if group else ()))]
        cache_key = digest_json([VERSION, self._count_test.level, inputs, group and vars(group)])
        if cache_key not in self._cache:
            seed = int(digest_json(key)[:8], 16)
            self._cache[cache_key] = dataclasses.asdict(self._assess(place, recent, group, seed))
        self.used.append(cache_key)
        assessment = Assessment.from_json(self._cache[cache_key])

        self._sizes[place] = assessment.images
        if assessment.comparable:
            self.quiet.append(place)
        for finding in assessment.findings:  # evidence that has raised an alarm is not used again
            self.quiet = [earlier for earlier in self.quiet if earlier not in finding.batches]
            self._group = finding if finding.members else self._group
        return assessment

    def _assess(self, place: int, recent: Sequence[int], group: Finding | None, seed: int) -> Assessment:
        batch = self._load(place)
        count_share = COUNT_SHARE if self._reference() else COUNT_SHARE_WITHOUT_REFERENCE
        level = (1 - count_share) * self._count_test.level
        scenes = ~self._copies(place, place)[0]
        findings = self._count(place, batch, scenes, count_share * self._count_test.level)
        pool, comparable = self._pool([*recent, place]), True
        batches = [*recent, place][::-1]
        if (pool.ages == 0).any() and (pool.ages > 0).any():
            longest = int(pool.ages.max())  # against the reference alone, which shows a slow drift
            windows = [*(window for window in _WINDOWS if window < longest), longest]
            together = Permutations(pool.ages, pool.sample.classes, windows, seed)
            alone = Permutations(pool.ages, pool.sample.classes, [1], seed)
            count = min(_MAX_UNUSUAL, len(pool.ages) // 2)
            unusual = np.lexsort((pool.sample.lots, pool.sample.scores))[:count]
            near = Neighbourhoods(pool.sample.rows, pool.sample.classes, unusual)
            sets = near.around_first(math.ceil(_CENTRE_SHARE * count))
            found = _test_groups(pool, together, unusual, sets, batches, level)
            if group:
                rows = np.array([self._load(at).rows[row] for at, row in group.members])
                classes = np.array([self._load(at).classes[row] for at, row in group.members])
                followed = _follow_group(
                    pool, alone, unusual, near.around(rows, classes), group, place, level
                )
                seen = [member for finding in followed for member in finding.members]
                found = followed + [new for new in found if not any(member in seen for member in new.members)]
            findings += found + _test_scores(pool, together, unusual, batches, level)
            comparable = alone.test_ranks(pool.sample.scores, _TOO_GOOD).p_value == 1
        return Assessment(findings, len(batch), int(scenes.sum()), comparable)

    def _count(self, place: int, batch: Sample, scenes: Array, level: float) -> list[Finding]:
        """Apply the tests that need only the calibration scores."""
        test, reference = self._count_test, self._reference()
        extreme = int((batch.scores < self._calibration[0]).sum())
        # Near copies all count here, since a covered lens gives nothing else.
        if (
            extreme >= max(MIN_GROSS_IMAGES, len(batch) // 2 + 1)
            and test.p_value(extreme, len(batch)) < level
        ):
            return [Finding("gross", [place], place, extreme)]
        scores, classes = batch.scores[scenes], batch.classes[scenes]
        if batch.whole and not (batch.scores[~scenes] < self._calibration[test.rank - 1]).any():
            scores, classes = batch.whole
        flagged = ~(scores >= self._calibration[test.rank - 1])
        known = np.flatnonzero(np.bincount(reference.classes) >= MIN_CLASS_ROWS) if reference else np.zeros(0)
        is_known = np.isin(classes, known)
        # The other tests judge the classes that the reference knows, whose mix must not count here.
        usual = min(int(flagged[is_known].sum()), int(test.expected_rate * is_known.sum()))
        counts = usual + int(flagged[~is_known].sum()), len(flagged)
        if test.alarm(*counts) and test.p_value(*counts) < level:
            return [Finding("count", [place], place, int(flagged.sum()), test.expected_rate * len(flagged))]
        return []

    def _sample(self, place: int) -> Sample:
        sample = self._load(place) if place >= 0 else self._reference()
        assert sample is not None
        return sample

    def _find_copies(self, earlier: int, later: int) -> tuple[Array, Array]:
        """Mask the images of two samples that give way to a near copy in the other."""
        first, second = self._sample(earlier), self._sample(later)
        reference = self._reference()
        radius = reference.burst_radius if reference else min(first.burst_radius, second.burst_radius)
        near = np.flatnonzero(first.rows @ second.rows.T >= 1 - max(radius, 1e-6))
        ours, theirs = np.divmod(near, len(second))
        # Lots ignore the batch, so what remains of exchangeable images is still exchangeable.
        yields = first.lots[ours] > second.lots[theirs]
        if earlier != later:
            yields |= first.lots[ours] == second.lots[theirs]
        masks = np.zeros(len(first), bool), np.zeros(len(second), bool)
        masks[0][ours[yields]] = masks[1][theirs[~yields]] = True
        return masks if earlier != later else (masks[0], masks[0])

    def _pool(self, batches: Sequence[int]) -> _Pool:
        """Join the reference and these batches, with one image of each scene."""
        places = [-1, *batches] if self._reference() else list(batches)
        samples = [self._sample(place) for place in places]
        copies = [np.zeros(len(sample), bool) for sample in samples]
        for later in range(len(places)):
            for earlier in range(later + 1):
                masks = self._copies(places[earlier], places[later])
                copies[earlier] |= masks[0]
                copies[later] |= masks[1]
        kept = [np.flatnonzero(~mask) for mask in copies]
        rows, scores, classes, lots = [
            np.concatenate([getattr(sample, name)[own] for sample, own in zip(samples, kept, strict=True)])
            for name in ("rows", "scores", "classes", "lots")
        ]
        sizes = list(map(len, kept))
        ages = np.repeat(np.arange(len(places))[::-1], sizes)
        return _Pool(
            Sample(rows, scores, classes, lots), np.repeat(places, sizes), np.concatenate(kept), ages
        )


def _members(pool: _Pool, images: Array, window: int) -> list[list[int]]:
    inside = images[pool.ages[images] < window]
    return [[int(pool.places[image]), int(pool.numbers[image])] for image in inside]


def _test_groups(
    pool: _Pool, permutations: Permutations, unusual: Array, sets: Array, batches: Sequence[int], level: float
) -> list[Finding]:
    """Look for a neighbourhood of unusual images that belongs to the latest `batches`, given newest first."""
    result = permutations.test_sets(unusual, sets, LEVEL_SHARES["group"] * level)
    if result.p_value == 1:
        return []
    members = _members(pool, unusual[sets[result.hypothesis]], result.window)
    since = min(place for place, _ in members)
    return [Finding("group", [at for at in batches[::-1] if at >= since], since, len(members), 0, members)]


def _follow_group(
    pool: _Pool, alone: Permutations, unusual: Array, sets: Array, group: Finding, place: int, level: float
) -> list[Finding]:
    """Look for more of a group in the newest batch alone. Knowing where to look, this needs fewer images."""
    result = alone.test_sets(unusual, sets, LEVEL_SHARES["same group"] * level)
    if result.p_value == 1:
        return []
    members = _members(pool, unusual[sets[result.hypothesis]], 1)
    return [Finding("same group", [place], group.since, group.images + len(members), 0, members)]


def _test_scores(
    pool: _Pool, permutations: Permutations, unusual: Array, batches: Sequence[int], level: float
) -> list[Finding]:
    """Look for too many of the lowest scores, and for a fall of all scores."""

    def finding(sign: Sign, result: Strongest, images: Array) -> list[Finding]:
        if result.p_value == 1:
            return []
        inside, places = pool.ages < result.window, batches[: result.window][::-1]
        expected = float(images[~inside].mean() * inside.sum())
        return [Finding(sign, places, places[0], int(images[inside].sum()), expected)]

    scores = pool.sample.scores
    sets = np.arange(len(unusual)) < np.ceil(len(unusual) * np.array(_TAIL_SHARES))[:, None]
    tail = permutations.test_sets(unusual, sets, LEVEL_SHARES["tail"] * level)
    lowest = np.isin(np.arange(len(scores)), unusual[sets[tail.hypothesis]])
    shift = permutations.test_ranks(-scores, LEVEL_SHARES["shift"] * level)
    below_usual = scores < np.median(scores[pool.ages >= shift.window])
    return finding("tail", tail, lowest) + finding("shift", shift, below_usual)
