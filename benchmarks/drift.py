"""How often the monitor's tests raise an alarm, in histories drawn from real embeddings.

    python -m benchmarks.drift TRAIN TEST STORE WORK [--histories 250]

TRAIN and TEST are class folders. Each history leaves one class out, fits `md` at beta 1 on the rest of TRAIN,
and draws its 400 reference images and its days of 200 from TEST, without replacement. It has a quiet week,
and then three days of one kind. WORK gets the frames of the bursts: crops, as from a shaking camera.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from PIL import Image

import farfield
from farfield.detectors import Mahalanobis
from farfield.evaluation import DriftTest, Threshold
from farfield.evaluation.sequence import Sample, SequenceTest

MODEL = "{name: dino, hf: facebook/dinov2-small, input_size: 84}"
KINDS = ("plain", "bursts", "one class", "new class")
REFERENCE, DAY, WEEK, LAST_DAYS = 400, 200, 7, 3
SCENES, FRAMES, BURSTS_A_DAY = 40, 25, 2
NEW_SHARE, LEVEL, MMD_PERMUTATIONS = 0.08, 0.01, 199


def write_bursts(files: list[Path], folder: Path) -> None:
    generator = np.random.default_rng(0)
    for scene, file in enumerate(files):
        (folder / f"{scene:02}").mkdir(parents=True, exist_ok=True)
        image = Image.open(file).convert("RGB").resize((224, 224), Image.Resampling.BICUBIC)
        for frame, (left, top) in enumerate(generator.uniform(0, 4, (FRAMES, 2))):
            crop = image.resize((84, 84), Image.Resampling.BICUBIC, (left, top, left + 220, top + 220))
            crop.save(folder / f"{scene:02}/{frame:02}.png")


def mmd_alarm(reference: np.ndarray, day: np.ndarray, generator: np.random.Generator) -> bool:
    """Test as alibi-detect's MMDDrift does: a Gaussian kernel of the median width, and permutations."""
    rows = np.concatenate([reference, day])
    distances = 2 - 2 * rows @ rows.T
    kernel = np.exp(-distances / np.median(distances[::4, ::4]))
    signs = np.repeat(np.float32([1 / len(reference), -1 / len(day)]), [len(reference), len(day)])
    signs = np.stack([signs, *generator.permuted(np.tile(signs, (MMD_PERMUTATIONS, 1)), axis=1)])
    statistics = ((signs @ kernel) * signs).sum(1)
    return bool((statistics >= statistics[0]).mean() <= LEVEL)


def draw_history(kind: str, labels: np.ndarray, scenes: np.ndarray, new: str, generator) -> list[np.ndarray]:
    """Draw the row numbers of the reference, and of each day. The frames follow the rows of `labels`."""
    free = generator.permutation(np.setdiff1d(np.arange(len(labels)), scenes))
    known = free[labels[free] != new]
    first = REFERENCE + WEEK * DAY
    days, rest = np.split(known[:first], np.arange(REFERENCE, first, DAY)), known[first:]
    if kind == "one class":
        rest = rest[labels[rest] == labels[rest[0]]]
    bursts = generator.permutation(np.flatnonzero(labels[scenes] != new))
    newcomers = round(NEW_SHARE * DAY)
    for day in range(LAST_DAYS):
        added = np.zeros(0, int)
        if kind == "bursts":
            chosen = bursts[day * BURSTS_A_DAY :][:BURSTS_A_DAY]
            added = (len(labels) + FRAMES * chosen[:, None] + np.arange(FRAMES)).ravel()
        elif kind == "new class":
            added = free[labels[free] == new][day * newcomers :][:newcomers]
        days.append(np.concatenate([rest[day * DAY :][: DAY - len(added)], added]))
    return days


def alarms_in(history: list[Sample], generator: np.random.Generator) -> list[dict]:
    reference, *days = history
    threshold = Threshold.calibrate(reference.scores)
    count_test = DriftTest(REFERENCE, threshold.rank, LEVEL)
    sequence = SequenceTest(count_test, threshold.scores, lambda: reference, days.__getitem__)
    return [
        {
            "day": number + 1,
            "monitor": bool(sequence.add(number, str(generator.random())).findings),
            "count test": count_test.alarm(int((day.scores < threshold.value).sum()), len(day)),
            "MMD": mmd_alarm(reference.rows, day.rows, generator) if number >= WEEK else np.nan,
        }
        for number, day in enumerate(days)
    ]


def simulate(options) -> pd.DataFrame:
    def embed(folder: Path):
        return farfield.embed(folder, model=options.model, store=options.store, workers=1, quiet=True)

    train, test = embed(options.train), embed(options.test)
    labels, known = test.label.values.astype(str), train.label.values.astype(str)
    scenes = np.random.default_rng(0).choice(len(labels), SCENES, replace=False)
    write_bursts([options.test / path for path in test.path.values[scenes]], options.work / "bursts")
    rows = np.concatenate([test.embedding.values, embed(options.work / "bursts").embedding.values])
    names, records = np.unique(labels), []
    for number, new in enumerate(names):
        fit = Mahalanobis(beta=1).fit(train.embedding.values[known != new], known[known != new])
        scores, nearest = fit.score_samples(rows), np.searchsorted(names, fit.nearest_class(rows))
        for kind in options.kinds:
            for history in range(number, options.histories, len(names)):
                generator = np.random.default_rng([options.seed, history, KINDS.index(kind)])
                samples = [
                    Sample.of(rows[day], scores[day], nearest[day], generator.random(len(day)))
                    for day in draw_history(kind, labels, scenes, new, generator)
                ]
                records += [
                    {"kind": kind, "history": history, **day} for day in alarms_in(samples, generator)
                ]
    return pd.DataFrame(records)


def report(table: pd.DataFrame) -> None:
    tests = ["monitor", "count test", "MMD"]
    table = table.astype(dict.fromkeys(tests, float)).assign(
        days=table["kind"].where(table["day"] > WEEK, "quiet week")
    )
    by_history = table.groupby(["days", "kind", "history"])[tests]
    rates = by_history.mean().groupby("days")
    print("The percentage of batches with an alarm, and its standard error over histories")
    print((100 * rates.agg(["mean", "sem"])).round(2).to_string())
    if "new class" in rates.groups:
        print("The percentage of histories in which the new class is found within three days")
        print((100 * by_history.max().loc["new class"].mean()).round(1).to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for folder in ("train", "test", "store", "work"):
        parser.add_argument(folder, type=lambda text: Path(text).absolute())
    parser.add_argument("--histories", type=int, default=250, help="of each kind")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", type=yaml.safe_load, default=MODEL, help="a study's entry for it, as YAML")
    report(simulate(parser.parse_args()))
