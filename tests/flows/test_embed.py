"""`embed`: cached features without a study."""

import json
import shutil
import urllib.request
import zipfile

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from PIL import Image

import farfield
from farfield.errors import InputError, RunFailedError, TransientError
from farfield.flows.embed import EmbedRequest
from farfield.storage.blocks import Blocks
from farfield.storage.pins import list_pins
from farfield.storage.store import Store
from farfield.storage.upkeep.gc import collect
from farfield.storage.upkeep.verify import verify
from support import TINY, cli, draw, python, write_images

MODEL = "{timm: test_resnet, pretrained: false, input_size: 32}"


def command(folder, data, *arguments):
    status, out, err = cli(
        "embed", folder / data, "--model", MODEL, "--store", folder / "store", "--json", *arguments
    )
    assert status == 0, err
    return json.loads(out)


def test_rows_are_shared_with_studies_both_ways(images):
    train = farfield.embed(images.folder / "data/train", model=TINY, store=images.folder / "store")
    assert images.edit(keep_runs=1).run()["images_embedded"] == 12 + 6
    xr.testing.assert_identical(train, images.results().features("tiny", "train"))
    assert command(images.folder, "data")["images_embedded"] == 0  # the three sets as one

    expected = train.embedding.values
    (images.folder / "data/train/cat/0000.png").unlink()
    images.run()
    collect(images.store, delete=True, embeddings=True)
    np.testing.assert_array_equal(train.embedding, expected)


def test_gc_keeps_every_cached_row_until_it_is_forgotten(tmp_path):
    store, photos = Store(str(tmp_path / "store")), write_images(tmp_path / "photos", 2)
    assert command(tmp_path, "photos")["images_embedded"] == 6
    write_images(photos, 1, 50)
    assert command(tmp_path, "photos")["images_embedded"] == 3 and len(list_pins(store)) == 1
    (photos / "owl").rename(tmp_path / "owl")
    assert command(tmp_path, "photos")["images"] == 6 and len(list_pins(store)) == 2
    collect(store, delete=True, embeddings=True)
    (tmp_path / "owl").rename(photos / "owl")
    assert command(tmp_path, "photos")["images_embedded"] == 0 and not verify(store).damage
    assert "(embed) / " in cli("store", "ls", store.location)[1]

    shutil.rmtree(photos)
    status, _, err = cli("embed", photos, "--model", "resnet18", "--store", store.location, "--forget")
    assert status == 2 and "test_resnet" in err
    assert command(tmp_path, "photos", "--forget")["forgotten"]
    collect(store, delete=True, embeddings=True)
    assert not store.keys()


def test_asking_again_writes_nothing_and_imports_neither_torch_nor_prefect(tmp_path):
    command(tmp_path, write_images(tmp_path / "photos", 2))
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "store").rglob("*")}
    code = f"""import sys, farfield
print(farfield.embed("photos", model={MODEL!r}).embedding.values.shape)
assert not sys.modules.keys() & {{"torch", "prefect"}}"""
    assert python(code, cwd=tmp_path).strip() == "(6, 96)"
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "store").rglob("*")} == before


def test_it_resumes(tmp_path, monkeypatch):
    write_images(tmp_path / "photos", 30)
    write = Blocks.write

    def first_block_only(self, block, values):
        if block:
            raise TransientError("cut off")
        write(self, block, values)

    with monkeypatch.context() as patch:
        patch.setattr(Blocks, "write", first_block_only)
        patch.setattr("farfield.flows.engines.RETRY_DELAYS", ())
        with pytest.raises(RunFailedError, match="cut off"):
            farfield.embed(tmp_path / "photos", TINY, tmp_path / "store")
    assert command(tmp_path, "photos")["images_embedded"] == 90 - 64


@pytest.mark.parametrize("labelled", [True, False])
def test_each_format_holds_the_rows_with_their_paths(tmp_path, labelled, monkeypatch):
    monkeypatch.setattr("farfield.query.feature_files._BLOCK_BYTES", 4 * 96 * 2)
    data = write_images(tmp_path / "photos", 5) / ("" if labelled else "cat")
    features = farfield.embed(data, TINY, tmp_path / "store").load()
    for name in ("out.parquet", "out.npy", "out.zarr", "out.zarr"):
        command(tmp_path, data, "-o", tmp_path / name)
    table, group = pd.read_parquet(tmp_path / "out.parquet"), xr.open_zarr(tmp_path / "out.zarr")
    for rows, paths in (
        (np.stack(table["embedding"]), table["path"]),
        (np.load(tmp_path / "out.npy"), (tmp_path / "out.paths.txt").read_text().splitlines()),
        (group.embedding, group.path.values),
    ):
        np.testing.assert_array_equal(rows, features.embedding)
        assert list(paths) == list(features.path.values)
    assert ("label" in table) == ("label" in group) == labelled


def test_each_row_of_a_parquet_file_gets_its_own_thumbnail(tmp_path, monkeypatch):
    monkeypatch.setattr("farfield.query.feature_files._BLOCK_BYTES", 100_000)
    for number in range(7):
        Image.new("RGB", (400, 200), (30 * number, 0, 0)).save(tmp_path / f"{number}.png")
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("0-broken.png", b"no image")
        for number in (6, 2, 0, 5, 1, 3, 4):
            archive.write(tmp_path / f"{number}.png", f"{number}.png")
    for _ in range(2):  # the second replaces the first
        command(
            tmp_path,
            tmp_path / "photos.zip",
            "-o",
            tmp_path / "a.parquet",
            "--thumbnails",
            "--on-error",
            "skip",
        )
    table = pd.read_parquet(tmp_path / "a.parquet")
    pictures = [Image.open(urllib.request.urlopen(url)) for url in table["thumbnail"]]
    assert {picture.size for picture in pictures} == {(128, 64)}
    assert [f"{round(picture.getpixel((9, 9))[0] / 30)}.png" for picture in pictures] == list(table["path"])
    assert len(farfield.audit(tmp_path / "a.parquet", store=tmp_path / "store", quiet=True)) == 2 * 7


def test_doubtful_labels_are_left_out_with_the_reason(tmp_path, capsys):
    write_images(tmp_path, 2, classes=["cat"])
    (tmp_path / "list.csv").write_text("path,label\ncat/0000.png,cat\ncat/0001.png,Cat\n")
    features = farfield.embed(tmp_path / "list.csv", TINY, tmp_path / "store")
    assert list(features.label.values) == [None] * 2 and "Its labels are left out." in capsys.readouterr().err


def test_an_undecodable_image_fails_or_is_named_and_left_out(tmp_path):
    (tmp_path / "photos").mkdir()
    draw(0).save(tmp_path / "photos/good.png")
    (tmp_path / "photos/cut.png").write_bytes((tmp_path / "photos/good.png").read_bytes()[:200])
    with pytest.raises(RunFailedError, match=r"cut\.png.*on_error"):
        farfield.embed(tmp_path / "photos", TINY, tmp_path / "store")
    record = command(tmp_path, "photos", "--on-error", "skip")
    assert record["images"] == 1 and "cut.png" in record["notes"][-1]


@pytest.mark.parametrize(
    "model", ["resnet18", "hf:owner/name", "timm: resnet18\nlayer: layer2", "{factory: 'net:make'}"]
)
def test_a_model_is_spelt_so_that_it_can_be_given_again(model):
    single = EmbedRequest.parse("{path: photos, labelled: false}", model, "store")
    assert EmbedRequest.parse("photos", single.model_text, "store").model == single.model
    assert not single.data.labelled


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["photos", "--model", "resnet1"], "resnet1"),
        (["photos", "--model", "{timm: resnet18, layers: x}"], "Did you mean 'layer'"),
        (["photos", "--model", "{embeddings: {train: a.npy, val: a.npy}}"], "needs a network"),
        (["photos", "--model", "{timm: [}"], "not valid YAML"),
        (["nowhere", "--model", MODEL], "nowhere"),
        (["{hold_out: 0.2}", "--model", MODEL], "needs a `path`"),
        (["photos", "--model", MODEL, "-o", "out.csv"], ".parquet, .npy, .zarr"),
        (["photos", "--model", MODEL, "-o", "out.npy", "--thumbnails"], "so write out.parquet"),
        (["photos", "--model", MODEL, "--thumbnails"], "add -o"),
        (["photos", "--model", MODEL, "-o", "mine.zarr"], "not an earlier folder of features"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "photos", 1)
    (tmp_path / "mine.zarr/notes").mkdir(parents=True)
    status, _, err = cli("embed", *arguments)
    assert status == 2 and words in err and not (tmp_path / "store").exists()


def test_mistakes_in_python_raise_input_errors(tmp_path):
    for data, model in ((np.zeros((2, 8, 8, 3)), TINY), (["a.png"], TINY), (tmp_path, object())):
        with pytest.raises(InputError):
            farfield.embed(data, model, tmp_path / "store")
