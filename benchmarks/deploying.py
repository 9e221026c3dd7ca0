"""Batch scoring against `embed`, and the ONNX file against the Python detector.

python -m benchmarks.deploying batch DIR MODEL SMALL_FOLDER LARGE_FOLDER
python -m benchmarks.deploying kill DIR FOLDER
python -m benchmarks.deploying onnx DIR FOLDER [--python BARE_PYTHON]
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

FARFIELD = [sys.executable, "-m", "farfield"]
TURNS = 3
ONNX_SCRIPT = Path(__file__).parent.parent / "examples/score_onnx.py"
TIMING = """
import time
seconds = []
for file in sys.argv[2:]:
    began = time.perf_counter()
    session.run(None, {"image": pixels(file)[None]})
    seconds.append(time.perf_counter() - began)
np.save("pixels.npy", [pixels(file) for file in sys.argv[2:]])
print(np.median(seconds))
"""


def measure(*arguments):
    """A command's seconds, and the peak of the memory of all its processes in MB."""
    began, peak = time.perf_counter(), 0
    process = psutil.Popen([*FARFIELD, *map(str, arguments)])
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
        time.sleep(0.5)
    assert process.returncode == 0
    return time.perf_counter() - began, peak / 1e6


def batch(options, scratch):
    """`score` and `embed` take turns, since a shared machine's speed drifts."""
    model, small, large = options.rest
    score = ["score", options.detector, "-o", scratch / "v.parquet"]
    commands = [[*score, small]]
    for turn in range(TURNS):
        commands += [[*score, large], ["embed", "--model", model, "--store", scratch / str(turn), large]]
    for command in commands:
        seconds, megabytes = measure(*command, "--on-error", "skip")
        print(f"{command[0]} {command[-1]}: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)


def kill(options, scratch):
    """Kill a batch once half of its rows are written, and resume it."""
    (folder,) = options.rest
    files, output = sorted(map(str, Path(folder).iterdir())), scratch / "v.csv"
    command = [*FARFIELD, "score", options.detector, folder, "-o", str(output), "--on-error", "skip"]
    process, partial = subprocess.Popen(command), scratch / "v.csv.partial"
    while not partial.exists() or partial.read_bytes().count(b"\n") < len(files) // 2:
        assert process.poll() is None
        time.sleep(0.5)
    process.kill()
    process.wait()
    subprocess.run(command, check=True)
    table = pd.read_csv(output)
    assert list(table["path"]) == files and (table["score"].isna() == table["error"].notna()).all()
    print(f"{len(table)} rows, one for each file, of which {table['error'].count()} have an error")


def onnx(options, scratch):
    """Run the manual's script on 24 files, and compare its scores and its time with Python's."""
    import torch

    import farfield
    from farfield.features.extraction.transforms import split_transform

    files = sorted(Path(options.rest[0]).absolute().rglob("*.[jJ]*"))
    files = files[:: len(files) // 24][:24]
    script = ONNX_SCRIPT.read_text()
    command = [
        options.python,
        "-I",
        "-c",
        script + TIMING,
        Path(options.detector, "detector.onnx").absolute(),
    ]
    *lines, onnx_seconds = subprocess.check_output([*command, *files], cwd=scratch, text=True).splitlines()
    scores = np.array([float(line.split("\t")[1]) for line in lines])

    detector, from_files, seconds = farfield.load_detector(options.detector), [], []
    for file in files:
        began = time.perf_counter()
        from_files.append(detector.score(file)[0].score)
        seconds.append(time.perf_counter() - began)
    _, normalise = split_transform(detector.load_network().transform)
    from_pixels = detector.module()(normalise(torch.tensor(np.load(scratch / "pixels.npy")))).numpy()
    for name, expected in (("the same pixels", from_pixels), ("files", from_files)):
        print(f"from {name}: {np.max(np.abs(scores - expected) / np.maximum(np.abs(expected), 1)):.1e}")
    print(f"one image: ONNX {float(onnx_seconds) * 1e3:.0f} ms, Python {np.median(seconds) * 1e3:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["batch", "kill", "onnx"])
    parser.add_argument("detector")
    parser.add_argument("rest", nargs="+")
    parser.add_argument("--python", default=sys.executable, help="one with onnxruntime, NumPy and Pillow")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FARFIELD_CACHE"] = scratch
        {"batch": batch, "kill": kill, "onnx": onnx}[options.what](options, Path(scratch))
