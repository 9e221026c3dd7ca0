"""Whether exported `fused` detectors keep their promises on real images.

    python -m benchmarks.promises splits WORK TRAIN VAL
    python -m benchmarks.promises alarms WORK TRAIN VAL --ood FOLDER...

TRAIN and VAL are class folders. A seeded half of VAL is the study's val set, and the other half is new to it.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import yaml

import farfield
from farfield.features.data.names import is_image
from farfield.features.extraction.chunks import GivenPicture

MODEL = "{timm: resnet18.a1_in1k, input_size: 98}"
SPLITS, BATCHES, BATCH_IMAGES, OOD_SHARE = 200, 20, 200, 0.2
_LOCALLY = {"engine": "local", "workers": 1, "quiet": True}


def images_in(*folders: Path) -> np.ndarray:
    return np.array(sorted(file for folder in folders for file in folder.rglob("*") if is_image(file.name)))


def study_with(options, val: np.ndarray) -> dict:
    """A study of one model, whose val set is a list of these files."""
    listed = options.work / "val.csv"
    listed.write_text("path,label\n" + "".join(f"{file},{file.parent.name}\n" for file in val))
    return {
        "store": str(options.work / "store"),
        "models": [options.model | {"name": "m", "fuse": True}],
        "train": str(options.train),
        "val": str(listed),
        "betas": [1],
    }


def export_for_split(options, seed: int):
    """Run and export on a half of val. Returns the detector, and the row numbers of the other half."""
    val = images_in(options.val)
    seen, new = np.array_split(np.random.default_rng(seed).permutation(len(val)), 2)
    study = study_with(options, val[seen])
    farfield.run(study, **_LOCALLY)
    return farfield.export(study, options.work / "detector", detector="fused"), new


def splits(options) -> None:
    """The share of new ID images that each split's export flags."""
    detector, _ = export_for_split(options, 0)
    pictures = [GivenPicture(file, detector.backbone.decoding) for file in images_in(options.val)]
    last, inner = next(detector.backbone.embed([pictures])).layers
    flagged = []
    for seed in range(SPLITS):
        detector, new = export_for_split(options, seed)
        verdicts = detector.score_embeddings(last[new], inner=inner[new])
        flagged.append(np.mean([verdict.is_ood for verdict in verdicts]))
    promised = detector.threshold.rank / (len(detector.threshold.scores) + 1)
    print(
        f"{SPLITS} exports flag {np.mean(flagged):.2%} of new ID images on average, with a standard error of "
        f"{np.std(flagged, ddof=1) / np.sqrt(SPLITS):.2%}. Their rank promises {promised:.2%}."
    )


def alarms(options) -> None:
    """Monitor batches of new ID images, and as many again in which a fifth are OOD."""
    detector, new = export_for_split(options, 0)
    inside, outside = images_in(options.val)[new], images_in(*options.ood)
    generator, incoming = np.random.default_rng(1), options.work / "incoming"
    shutil.rmtree(incoming, ignore_errors=True)
    for kind, ood_images in {"id": 0, "mixed": round(OOD_SHARE * BATCH_IMAGES)}.items():
        for number in range(BATCHES):
            (batch := incoming / f"{kind}-{number}").mkdir(parents=True)
            files = [
                *generator.choice(inside, BATCH_IMAGES - ood_images, replace=False),
                *generator.choice(outside, ood_images, replace=False),
            ]
            for row, file in enumerate(files):
                (batch / f"{row}{file.suffix}").symlink_to(file)
    table = farfield.monitor(options.work / "detector", incoming, store=options.work / "store").table()
    print(detector.describe())
    by_kind = table.groupby(table["batch"].str.partition("-")[0])
    print(by_kind.agg({"flagged": ["min", "mean", "max"], "alarm_from": "max", "alarm": ["sum", "count"]}))


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (splits, alarms)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=measures)
    for folder in ("work", "train", "val"):
        parser.add_argument(folder, type=lambda text: Path(text).absolute())
    parser.add_argument("--ood", type=lambda text: Path(text).absolute(), nargs="+")
    parser.add_argument("--model", type=yaml.safe_load, default=MODEL, help="a study's entry for it, as YAML")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    measures[arguments.case](arguments)
