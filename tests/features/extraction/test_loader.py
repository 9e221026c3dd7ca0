"""The loader and its views, against timm's and transformers' own transforms."""

import io
import itertools
import os
import signal
import subprocess
import sys
import tarfile
import threading

import numpy as np
import psutil
import pytest
import torch
import transformers
from PIL import Image
from timm.data import create_transform
from torchvision import transforms

from farfield.features.data.options import Dataset
from farfield.features.data.reader import read_dataset
from farfield.features.extraction import chunks
from farfield.features.extraction import loader as loader_module
from farfield.features.extraction.chunks import CentreCrop, GivenPicture, InputView, Resize
from farfield.features.extraction.loader import Loader
from farfield.features.extraction.transforms import split_transform
from farfield.features.networks.network import ProcessorTransform
from services import alive
from support import ROOT, wait_for

SHAPES = [(37, 91), (91, 37), (40, 40), (33, 35), (5, 3), (1, 1), (301, 200)]
SMALL = InputView(Resize(16, Image.Resampling.BICUBIC), CentreCrop(12, 12))


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def jpeg(image):
    image.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def load(loader, images, wanted=(0,)):
    """Each row's pixels under the first wanted view, and all the chunks."""
    (decoded,) = map(list, loader.load([(images, wanted)]))
    pairs = (pair for chunk in decoded for pair in zip(chunk.rows, chunk.pixels[wanted[0]], strict=True))
    return dict(pairs), decoded


def assert_split_equals_whole(transform, atol=0.0):
    view, normalise = split_transform(transform)
    for shape in SHAPES:
        pixels = torch.tensor(view.pixels(noise(*shape), {}))
        assert pixels.dtype == torch.uint8
        torch.testing.assert_close(normalise(pixels[None])[0], transform(noise(*shape)), atol=atol, rtol=0)
    return view


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear", "nearest", "lanczos"])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_timms_transforms_travel_as_uint8_and_keep_every_bit(crop_mode, interpolation):
    for size, share in itertools.product([(32, 32), (31, 31), (24, 40)], [0.875, 0.95, 1.0, 1.15]):
        view = assert_split_equals_whole(
            create_transform((3, *size), crop_pct=share, crop_mode=crop_mode, interpolation=interpolation)
        )
        if crop_mode != "border" and size[0] == size[1]:
            assert isinstance(view.finish, CentreCrop)


def test_transformers_processors_travel_as_uint8():
    square = {"height": 32, "width": 32}
    for processor in (
        transformers.ViTImageProcessor(size=square),
        transformers.BitImageProcessor(size={"shortest_edge": 36}, crop_size=square),
        transformers.ConvNextImageProcessor(size={"shortest_edge": 32}),
    ):
        assert_split_equals_whole(ProcessorTransform(processor), atol=1e-6)


def test_any_other_transform_runs_whole():
    offset = transformers.EfficientNetImageProcessor(size={"height": 8, "width": 8}, rescale_offset=True)
    grey = transforms.Compose([transforms.Grayscale(), transforms.ToTensor(), transforms.Normalize(0.5, 1)])
    for transform in (ProcessorTransform(offset), grey):
        view, normalise = split_transform(transform)
        assert normalise is None
        np.testing.assert_array_equal(view.pixels(noise(9, 7), {}), transform(noise(9, 7)))


def test_an_image_is_decoded_once_and_a_resize_is_shared_only_if_it_is_the_same(monkeypatch):
    configs = [(32, 0.8, "bicubic"), (40, 1.0, "bicubic"), (32, 0.8, "bilinear"), (32, 1.0, "bicubic")]
    whole = [create_transform(size, crop_pct=share, interpolation=kind) for size, share, kind in configs]
    views, normalisations = zip(*map(split_transform, whole), strict=True)
    data, calls = jpeg(noise(90, 70)), []
    expected = [transform(Image.open(io.BytesIO(data))) for transform in whole]
    decode, resize = chunks.decode, Image.Image.resize
    monkeypatch.setattr(chunks, "decode", lambda *a, **k: calls.append("decode") or decode(*a, **k))
    monkeypatch.setattr(Image.Image, "resize", lambda *a, **k: calls.append("resize") or resize(*a, **k))
    _, (chunk,) = load(Loader(views, 0), [GivenPicture(data)], range(4))
    assert calls == ["decode", "resize", "resize", "resize"]
    for number, normalise in enumerate(normalisations):
        assert torch.equal(normalise(torch.tensor(chunk.pixels[number][0])[None])[0], expected[number])


def test_fast_decoding_depends_on_the_view_alone():
    whole = [create_transform(size) for size in (224, 384)]
    fast, larger = (split_transform(transform, "fast")[0] for transform in whole)
    exact = split_transform(whole[0])[0]
    assert (fast.least_side, larger.least_side, exact.least_side) == (256, 512, None)
    data = jpeg(noise(150, 110).resize((1500, 1100)))
    _, (together,) = load(Loader([fast, larger, exact], 0), [GivenPicture(data)], range(3))
    for number, (view, scale) in enumerate([(fast, 4), (larger, 2), (exact, 1)]):
        image = Image.open(io.BytesIO(data))
        image.draft(None, (1500 // scale, 1100 // scale))
        np.testing.assert_array_equal(together.pixels[number][0], view.pixels(image, {}))
    assert 0 < np.abs(together.pixels[0][0] - together.pixels[2][0].astype(float)).mean() < 4


@pytest.fixture
def eager(monkeypatch):
    """Loaders start their processes for any number of images."""
    monkeypatch.setattr(loader_module, "_MIN_IMAGES_FOR_PROCESSES", 1)


def process_ids(loader, view=0):
    rows, _ = load(loader, [GivenPicture(noise(8, 8))] * 16, [view])
    return {int(pixels[0]) for pixels in rows.values()}


def reporting_view():
    """A view that gives the id of the process that made it, and whether that has imported torch."""
    return InputView(
        None, lambda image: np.array([os.getpid(), "torch" in sys.modules] if image.width == 8 else 0)
    )


def wait_for_processes(loader, view=0):
    wait_for(lambda: os.getpid() not in process_ids(loader, view))


@pytest.mark.parametrize("container", [False, True])
def test_processes_give_the_same_pixels_and_errors_without_importing_torch(tmp_path, eager, container):
    (folder := tmp_path / "images").mkdir()
    for number in range(40):
        (folder / f"{number:02}.jpg").write_bytes(b"broken" if number == 7 else jpeg(noise(30, 20, number)))
    with tarfile.open(tmp_path / "images.tar", "w") as archive:
        for file in sorted(folder.iterdir(), reverse=True):
            archive.add(file, file.name)
    listing = read_dataset(Dataset(path=f"{folder}{'.tar' * container}"))
    listing = listing.take(np.argsort(listing.paths))
    loader = Loader([SMALL, reporting_view()], 2)
    wait_for_processes(loader, 1)
    rows, decoded = load(loader, listing)
    reports, _ = load(loader, [GivenPicture(noise(8, 8))], [1])
    family = psutil.Process().children()
    loader.close()

    assert sorted(rows) == [*range(7), *range(8, 40)]
    for row, pixels in rows.items():
        np.testing.assert_array_equal(pixels, SMALL.pixels(Image.open(folder / f"{row:02}.jpg"), {}))
    ((row, error),) = (item for chunk in decoded for item in chunk.unreadable.items())
    assert row == 7 and "Cannot decode" in str(error) and "07.jpg" in str(error)
    pid, has_torch = reports[0]
    assert not has_torch and pid in [child.pid for child in family] and not psutil.pid_exists(int(pid))


def test_a_killed_process_loses_no_image(eager):
    loader = Loader([reporting_view()], 1)
    wait_for_processes(loader)
    (first,) = process_ids(loader)
    os.kill(first, signal.SIGKILL)
    assert len(load(loader, [GivenPicture(noise(8, 8))] * 9)[0]) == 9
    wait_for_processes(loader)
    assert process_ids(loader) != {first}
    loader.close()


def test_a_transform_that_a_child_cannot_repeat_runs_in_threads(eager):
    lock = threading.Lock()
    for finish in (lambda _: np.array([os.getpid(), lock.locked()]), lambda _: np.array([os.getpid()])):
        before = set(psutil.Process().children())
        loader = Loader([InputView(None, finish)], 1)
        assert process_ids(loader) == {os.getpid()}
        wait_for(lambda: process_ids(loader) and set(psutil.Process().children()) <= before)  # noqa: B023
        assert process_ids(loader) == {os.getpid()}
        loader.close()


def test_decoding_runs_ahead_across_blocks_but_not_without_bound():
    taken = []

    def blocks():
        for number in range(100):
            taken.append(number)
            yield [GivenPicture(noise(9, 9))] * (number % 2), [0]

    loader = Loader([SMALL], 2)
    loaded = loader.load(blocks())
    assert [len(list(next(loaded))) for _ in range(4)] == [0, 1, 0, 1]
    assert 5 < len(taken) < 10
    loader.close()


UNGUARDED = """
import multiprocessing, os, time
import numpy as np
from PIL import Image
from farfield.features.extraction.loader import Loader
from farfield.features.extraction.chunks import GivenPicture
from farfield.features.extraction.chunks import InputView

multiprocessing.current_process().daemon = True  # as in a Dask worker, which may then have no children
loader = Loader([InputView(None, lambda image: np.array(os.getpid() if image.width == 1 else 0))], 2)
pids = set()
while len(pids - {os.getpid()}) < 2:
    for block in loader.load([([GivenPicture(Image.new("RGB", (1, 1)))] * 300, [0])]):
        pids |= {int(pid) for chunk in block for pid in chunk.pixels[0]}
print(*pids - {os.getpid()}, flush=True)
time.sleep(60)
"""


def test_a_daemonic_script_without_a_main_guard_has_processes_that_end_with_its_kill(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, env=environment
    ) as script:
        family = [psutil.Process(int(pid)) for pid in script.stdout.readline().split()]
        script.kill()
    assert len(family) == 2
    wait_for(lambda: not alive(family), 20)
