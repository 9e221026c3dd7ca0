import gzip
import io
import shutil
import struct
import tarfile
import unicodedata
import zipfile

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from farfield.errors import InputError
from farfield.features.data import lists, published
from farfield.features.data.decoding import picture, read_bytes
from farfield.features.data.options import Dataset
from farfield.features.data.reader import read_dataset
from farfield.features.data.selection import hold_out
from packing import FORMATS, pack
from support import CLASSES, draw, write_images


def read(path, **options):
    return read_dataset(Dataset(path=path, **options), download=True)


def rows(listing):
    return list(zip(listing.paths, listing.labels, strict=True))


def pixels(listing):
    return np.array([picture(listing, *item) for item in sorted(read_bytes(listing))])


def test_every_format_gives_the_same_results_and_is_embedded_once(images):
    images.run()
    features, metrics = images.results().features("tiny", "train").load(), images.results().metrics()
    for kind in FORMATS:
        images.edit(
            train=pack(images.folder / "data/train", kind), val=pack(images.folder / "data/val", kind)
        )
        assert images.run()["images_embedded"] == 0, kind
        again = images.results().features("tiny", "train").load()
        assert again.embedding.equals(features.embedding) and again.label.equals(features.label), kind
        pd.testing.assert_frame_equal(images.results().metrics(), metrics)


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_reads_any_rows_back(tmp_path, kind):
    folder = write_images(tmp_path / "set", 5)
    chosen = np.array([14, 0, 7, 6])
    np.testing.assert_array_equal(pixels(read(pack(folder, kind)).take(chosen)), pixels(read(folder))[chosen])


def test_clutter_is_neither_image_nor_class(tmp_path):
    write_images(tmp_path / "set", 1, classes=["cat", "dog/deep/er"])
    for name in (
        ".DS_Store",
        "cat/._0000.png",
        "__MACOSX/cat/1.png",
        ".ipynb_checkpoints/2.png",
        "notes/a.txt",
        "LICENSE.txt",
        "cat/b.dcm",
    ):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).write_text("x")
    draw(1).save(tmp_path / "set/cat/UP.JPEG", "PNG")
    (tmp_path / "set/cat/loop").symlink_to(tmp_path / "set")
    listing = read(tmp_path / "set")
    assert rows(listing) == [("cat/0000.png", "cat"), ("cat/UP.JPEG", "cat"), ("dog/deep/er/0000.png", "dog")]
    assert "cat/b.dcm" in listing.notes[0]


CLEAN = [("cat/a b.1.png", "3"), ("dog/été.png", "10"), ("dog/x.png", None)]
LIST = "cat/a b.1.png 3\ndog/été.png 10\ndog/x.png -1\n"
CSV = "path,label\ncat/a b.1.png,3\ndog/été.png,10\ndog/x.png,-1\n"


@pytest.fixture
def listed(tmp_path):
    for seed, (path, _) in enumerate(CLEAN):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        draw(seed).save(tmp_path / unicodedata.normalize("NFD", path))

    def write(text, name="list.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        LIST,
        LIST.replace("\n", "\r\n\r\n").replace("/", "\\"),
        "My images, 2024\n\n" + LIST.replace("png ", "png\t"),
        CSV,
        CSV.partition("\n")[2],
        CSV.replace("\n", "\r").replace(",", ";"),
        "Export of 3 files;;\n;;\n" + CSV.replace("path,label", "File Name,CLASS").replace(",", ";") + ";\n",
        "Image\n" + CSV.replace(",", "\t"),
        CSV.replace(",3", ",3.0").replace(",", " , "),
        'id,label,path,note\n1,3,"cat/a b.1.png","a, b\nc"\n2,10,./dog/été.png,\n3,-1,dog/x.png\n',
    ],
)
def test_lists_as_people_save_them(listed, text, encoding):
    assert rows(read(listed(text, encoding=encoding))) == CLEAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LIST + "dog/x.png\n", "line 4: this line has no label, unlike line 1"),
        (LIST + "Total: 3\n", "line 4: expected an image's path"),
        ("cat/a b.1.png 3 7\n", "line 1: '3 7' is more than one label"),
        (CSV.replace("-1", ""), "line 4: the label is missing"),
        (CSV + "dog/x.png,1,2\n", "line 5: the cells do not match"),
        (CSV.replace("-1", "03"), "line 4: the label '03' is spelled '3' on line 2"),
        ("path,label\ndog/x.png,Dog.\ndog/été.png,dog\n", "line 3: the label 'dog' is spelled 'Dog.'"),
        ("path,label,class\ndog/x.png,1,2\n", "'label', 'class', and any could be meant"),
        ("path,noisy_0,noisy_5\ndog/x.png,1,2\n", "cannot tell which of noisy_0, noisy_5"),
        (LIST + "gone.png 1\nlost.png 1\n", r"2 missing files.*\n  line 4: gone.png\n  line 5: lost.png"),
        ("elsewhere/a.png 1\n", "Set `root:`"),
        ("path,label\n", "is empty"),
    ],
)
def test_ambiguous_lists_name_the_line(listed, text, message):
    with pytest.raises(InputError, match=message):
        read(listed(text))


def test_columns_and_rows_can_be_chosen(listed, monkeypatch):
    file = listed("path,noisy_0,noisy_5,is_valid\ndog/x.png,a,b,False\ncat/a b.1.png,c,d,True\n")
    assert rows(read(file, label_column="noisy_5", where={"is_valid": "true"})) == [("cat/a b.1.png", "d")]
    monkeypatch.setattr(lists, "MAX_LIST_BYTES", 10)
    with pytest.raises(InputError, match="the limit"):
        read(file)


@pytest.mark.parametrize("boxes", ["", " 85 1 499 272 n01443537 1 2 3 4 "])
def test_imagenets_flat_val(tmp_path, boxes):
    draw(0).save(tmp_path / "ILSVRC2012_val_00000001.JPEG")
    (tmp_path / "LOC_val_solution.csv").write_text(
        f"ImageId,PredictionString\nILSVRC2012_val_00000001,n01443537{boxes}\n"
    )
    assert rows(read(tmp_path / "LOC_val_solution.csv")) == [("ILSVRC2012_val_00000001.JPEG", "n01443537")]


def test_tiny_imagenets_val(tmp_path):
    (tmp_path / "images").mkdir()
    draw(0).save(tmp_path / "images/val_0.JPEG")
    (tmp_path / "val_annotations.txt").write_text("val_0.JPEG\tn03444034\t0\t32\t44\t62\n")
    assert rows(read(tmp_path)) == [("val_0.JPEG", "n03444034")]


def test_integers_get_their_names_by_number_not_by_position(tmp_path):
    write_images(tmp_path, 1, classes=["1", "2", "10"])
    assert list(read(tmp_path, label_space="imagenet-1k").labels) == ["n01443537", "n01530575", "n01484850"]
    assert read(tmp_path).classes.names == ("1", "2", "10")
    with pytest.raises(InputError, match="label 10, but the classes run from 0 to 2"):
        read(tmp_path, class_names=list(CLASSES))


PIXELS = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8)


def write_idx(folder, prefix, opener=open, suffix=""):
    with opener(folder / f"{prefix}-images-idx3-ubyte{suffix}", "wb") as file:
        file.write(struct.pack(">4I", 2051, 5, 32, 32) + PIXELS[..., 0].tobytes())
    with opener(folder / f"{prefix}-labels-idx1-ubyte{suffix}", "wb") as file:
        file.write(struct.pack(">2I", 2049, 5) + bytes(range(5)))


def test_raw_pixel_formats(tmp_path):
    planar = PIXELS.transpose(0, 3, 1, 2)
    np.save(tmp_path / "a.npy", PIXELS)
    np.save(tmp_path / "b.npy", planar.copy())
    np.save(tmp_path / "labels.npy", np.arange(5))
    (tmp_path / "ten.bin").write_bytes(b"".join(bytes([n]) + planar[n].tobytes() for n in range(5)))
    (tmp_path / "hundred.bin").write_bytes(b"".join(bytes([19, n]) + planar[n].tobytes() for n in range(5)))
    for name in ("a.npy", "b.npy", "ten.bin", "hundred.bin"):
        listing = read(tmp_path / name)
        np.testing.assert_array_equal(pixels(listing), PIXELS)
        assert (list(listing.labels), listing.content) == (list("01234"), read(tmp_path / "a.npy").content)
    write_idx(tmp_path, "t10k", gzip.open, ".gz")
    listing = read(tmp_path / "t10k-images-idx3-ubyte.gz")
    np.testing.assert_array_equal(pixels(listing)[..., 2], PIXELS[..., 0])
    assert list(listing.labels) == list("01234")


def test_a_torchvision_set_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("FARFIELD_CACHE", str(tmp_path))
    with pytest.raises(InputError, match="not been downloaded"):
        published.local_copy("torchvision:mnist/test", download=False)
    (raw := tmp_path / "datasets/torchvision/MNIST/raw").mkdir(
        parents=True
    )  # as torchvision leaves a download
    write_idx(raw, "train"), write_idx(raw, "t10k")
    listing = read("torchvision:mnist/test")
    np.testing.assert_array_equal(pixels(listing)[..., 0], PIXELS[..., 0])
    assert listing.labels[1] == "1 - one"
    with pytest.raises(InputError, match="Did you mean 'cifar10'"):
        read("torchvision:cifar-10/test")


def test_bad_containers_are_refused(tmp_path):
    folder = write_images(tmp_path / "set", 2)
    whole = (tmp_path / pack(folder, "tar")).read_bytes()
    with tarfile.open(tmp_path / "set.tar") as tar:
        (tmp_path / "cut.tar").write_bytes(whole[: tar.getmembers()[-1].offset])
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    np.save(tmp_path / "floats.npy", PIXELS / 255)
    for name in ("junk.zip", "junk.parquet", "junk.bin", "junk.tar.gz"):
        (tmp_path / name).write_text("junk")
        with pytest.raises(InputError, match=name):
            read(tmp_path / name)
    for name, message in {
        "cut.tar": "cut short",
        "objects.npy": "does not unpickle",
        "floats.npy": "images are uint8",
    }.items():
        with pytest.raises(InputError, match=message):
            read(tmp_path / name)
    with pytest.raises(InputError, match="`label_column:` has no meaning"):
        read(folder, label_column="x")


def test_members_are_never_written_by_their_names(tmp_path):
    draw(0).save(data := io.BytesIO(), "PNG")
    (tmp_path / "in").mkdir()
    with zipfile.ZipFile(tmp_path / "in/a.zip", "w") as archive:
        archive.writestr("../out.png", data.getvalue())
    assert len(pixels(read(tmp_path / "in/a.zip"))) == 1
    assert [path.name for path in tmp_path.rglob("*")] == ["in", "a.zip"]


def test_a_folder_of_several_splits_must_be_narrowed(tmp_path):
    table = pq.read_table(pack(write_images(tmp_path / "set", 1), "parquet"))
    (tmp_path / "hub").mkdir()
    for name in ("train-0", "test-0"):
        pq.write_table(table, tmp_path / f"hub/{name}.parquet")
    with pytest.raises(InputError, match="several splits: test, train"):
        read(tmp_path / "hub")
    assert len(read(tmp_path / "hub/train-*")) == 3


def test_selections_are_seeded_and_stable_under_growth(tmp_path):
    write_images(tmp_path, 20)
    first = read(tmp_path, classes=["cat", "owl"], limit_per_class=5)
    assert list(first.labels) == ["cat"] * 5 + ["owl"] * 5
    assert list(first.paths) != list(read(tmp_path, classes=["cat", "owl"], limit_per_class=5, seed=1).paths)
    write_images(tmp_path, 1, 50, ["cat"])
    assert len(set(first.paths) - set(read(tmp_path, classes=["cat", "owl"], limit_per_class=5).paths)) <= 1
    with pytest.raises(InputError, match="Did you mean 'owl'"):
        read(tmp_path, classes=["owls"])


def test_a_split_is_stratified_and_keeps_groups_together(tmp_path):
    listing = read(write_images(tmp_path, 40))
    rest, held = hold_out(listing, Dataset(hold_out=0.25), len(listing))
    assert (
        sorted([*rest.paths, *held.paths]) == list(listing.paths)
        and list(np.bincount(held.classes.codes)) == [10] * 3
    )
    rest, held = hold_out(listing, Dataset(hold_out=0.25, group_pattern=r"/(\d{3})"), len(listing))
    assert len(held) == 30 and not {path[4:7] for path in rest.paths} & {path[4:7] for path in held.paths}


def test_a_study_splits_by_a_manifests_group_column(images):
    manifest = pd.read_csv(pack(images.folder / "data/train", "csv"))
    manifest.assign(Patient=np.arange(24) % 4).to_csv(images.folder / "data/all.csv", index=False)
    images.edit(train="data/all.csv", val={"hold_out": 0.25, "group_column": "patient"}).run()
    assert len({int(path[-5]) % 4 for path in images.results().features("tiny", "val").path.values}) == 1


def test_labels_line_up_by_name(images):
    shutil.rmtree(images.folder / "data/val/cat")
    images.run()
    assert images.results().accuracy()["accuracy"].item() == 1
    write_images(images.folder / "data/val", 1, classes=["yak"])
    with pytest.raises(InputError, match="val has 1 class that train lacks: 'yak'"):
        images.plan()
    draw(0).save(images.folder / "data/train/loose.png")
    with pytest.raises(InputError, match=r"1 sample without a class, such as loose.png"):
        images.plan()


def test_shared_images_and_all_missing_files_are_reported(images):
    shutil.copy(images.folder / "data/train/cat/0001.png", images.folder / "data/odd/fern/twin.png")
    assert "odd and train share 1 identical image" in images.run()["notes"][0]
    for name in "ab":
        (images.folder / f"{name}.txt").write_text(f"{name}.png -1\n")
    with pytest.raises(InputError, match=r"(?s)line 1: a.png.*line 1: b.png"):
        images.edit(ood={"a": "a.txt", "b": "b.txt"}).plan()
