"""What `monitor` costs as batches pile up, in CPU seconds.

    python -m benchmarks.batches WORK

A tiny network with random weights embeds batches of 10 noisy images, so that the monitor's own work shows.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from PIL import Image

import farfield

MODEL = {"name": "tiny", "timm": "test_resnet", "pretrained": False, "input_size": 32}
BATCH_IMAGES, REPEATS = 10, 3
GENERATOR = np.random.default_rng(0)


def write_images(folder: Path, count: int, tint: int | None = None) -> None:
    folder.mkdir(parents=True)
    for number in range(count):
        colour = 90 + 60 * (number % 2 if tint is None else tint) + GENERATOR.normal(0, 6, 3)
        pixels = GENERATOR.normal(colour, 20, (32, 32, 3)).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")


def seconds_to_monitor(work: Path, name: str, batches: range) -> float:
    for number in batches:
        write_images(work / name / str(number), BATCH_IMAGES)
    start = time.process_time()
    farfield.monitor(work / "detector", work / name, work / f"{name} store", workers=1, quiet=True)
    return time.process_time() - start


def main(work: Path) -> None:
    for tint in (0, 1):
        write_images(work / "train" / str(tint), 200, tint)
    study = {"store": str(work / "store"), "models": [MODEL], "train": str(work / "train")}
    study |= {"val": {"hold_out": 0.5}, "betas": [1]}
    farfield.run(study, engine="local", workers=1, quiet=True)
    farfield.export(study, work / "detector", detector="md", beta=1)
    seconds_to_monitor(work, "warm-up", range(2))
    for count in (30, 300):
        first = seconds_to_monitor(work, str(count), range(count))
        more = [seconds_to_monitor(work, str(count), range(n, n + 1)) for n in range(count, count + REPEATS)]
        print(f"{count} batches: {first:.2f} s. One more: {np.median(more):.2f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=lambda text: Path(text).absolute(), help="a new folder")
    main(parser.parse_args().work)
