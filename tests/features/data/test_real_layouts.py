"""Small sets in the shapes of public ones. Each is read rightly, or its message names the cause."""

import io
import itertools
import json
import os
import pickle
import struct
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from farfield.errors import InputError
from farfield.features.data import fingerprints
from farfield.features.data.checks import content_notes
from farfield.features.data.decoding import decode, picture, read_bytes
from farfield.features.data.options import Dataset, Decoding
from farfield.features.data.reader import read_corrupted, read_dataset

_SEEDS = itertools.count()
HEIC = Path(__file__).parents[2] / "fixtures/red-left-blue-right-turned.heic"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def png(values=None):
    if values is None:
        values = np.random.default_rng(next(_SEEDS)).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(values).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def put(name, content=None):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(
        png() if content is None else content.encode() if isinstance(content, str) else content
    )
    return name


def images(*names):
    for name in names:
        put(name)


def tar(name, *members):
    Path(name).parent.mkdir(exist_ok=True)
    with tarfile.open(name, "w") as archive:
        for member in members:
            path, data = (member, png()) if isinstance(member, str) else (member[0], member[1].encode())
            (entry := tarfile.TarInfo(path)).size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return name


def parquet(name, names=None, **columns):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    described = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    pq.write_table(pa.table(columns).replace_schema_metadata(described if names else None), name)
    return name


def read(path, **options):
    return read_dataset(Dataset(path=path, **options))


def labels(path, **options):
    return list(read(path, **options).labels)


def notes(path, **options):
    return " ".join(read(path, **options).notes)


def refusal(path, **options):
    with pytest.raises(InputError) as raised:
        read(path, **options)
    return str(raised.value)


# Class names


@pytest.mark.parametrize(
    "text",
    [
        "ash\nelm\noak\n",
        "class_name\nash\nelm\noak\n",
        "# trees, in order\nash\nelm\noak\n",
        '["ash", "elm", "oak"]',
        '{"2": "oak", "0": "ash", "1": "elm"}',
        '{"oak": 2, "ash": 0, "elm": 1}',
        '{"id2label": {"0": "ash", "1": "elm", "2": "oak"}}',
        '{"0": ["ash", "Fraxinus"], "1": ["elm", "Ulmus"], "2": ["oak", "Quercus"]}',
        "id,name\n2,oak\n0,ash\n1,elm\n",
        'Trees;;\n"Name";"ID";"Note"\n"ash";0.0;x\n"elm";1.0;\n"oak";2.0;',
        "0 ash\n1 elm\n2 oak",
        "ash:0\nelm:1\noak:2",
    ],
)
def test_class_names_as_people_keep_them(text):
    images("set/0/a.png", "set/1/a.png", "set/2/a.png")
    assert labels("set", class_names=put("names.txt", text)) == ["ash", "elm", "oak"]


def test_class_names_that_would_shift_or_merge():
    images("set/0/a.png", "set/1/a.png", "one/1/a.png", "one/2/a.png")
    assert "'Trees', is a header" in notes("set", class_names=put("titled.txt", "Trees\nash\nelm"))
    assert "calls both 0 and 1 'crane'" in refusal("set", class_names=put("twice.txt", "crane\ncrane"))
    assert "one class" in notes("set", class_names=["bird", "bird"])
    assert "not in the line 'Trees'" in refusal("set", class_names=put("mixed.txt", "Trees\n0 ash\n1 elm"))
    assert "on one line" in refusal("set", class_names=put("row.txt", "ash, elm"))
    assert "start at 1" in refusal("one", class_names=["ash", "elm"])
    assert labels("one", class_names=put("numbered.txt", "1 ash\n2 elm")) == ["ash", "elm"]


# Folders


def test_a_class_never_vanishes_in_silence():
    images("set/ash/a.png", "set/elm/a.png", "set/oak/IMG_0001")
    Path("set/yew").mkdir()
    Path("set/fir").symlink_to("unmounted")
    Path("set/self").symlink_to("self")
    os.mkfifo("set/ash/pipe.png")
    said = notes("set")
    assert labels("set") == ["ash", "elm"]
    assert "no class: oak, yew" in said and "oak/IMG_0001" in said and "ash/pipe.png, fir, self" in said
    assert "leads to no file" in refusal("set/self")


def test_a_class_folder_whose_name_is_not_utf_8():
    images(os.fsdecode(b"set/caf\xe9/a.png"), "set/tea/a.png")
    assert read("set").classes.names == ("café", "tea")


def test_heic_photos_are_read_upright():
    listing = read(Path(put("set/IMG_1.HEIC", HEIC.read_bytes())).parent)
    photo = picture(listing, *next(read_bytes(listing)))
    assert photo.size == (64, 96)
    np.testing.assert_allclose(
        [photo.getpixel((32, 8)), photo.getpixel((32, 88))], [(200, 30, 30), (30, 30, 200)], atol=8
    )


@pytest.mark.parametrize("container", ["folder", "tar"])
def test_label_files_outrank_batch_folders_but_not_class_folders(container):
    def pack(folders):
        paths = [f"{folder}/{number}.png" for folder in folders for number in (0, 1)]
        table = "file_name,label\n" + "".join(
            f"{path},{('ash', 'elm')[row % 2]}\n" for row, path in enumerate(paths)
        )
        if container == "tar":
            return tar(f"{folders[0]}-set.tar", *paths, ("metadata.csv", table))
        images(*(f"{folders[0]}-set/{path}" for path in paths))
        return Path(put(f"{folders[0]}-set/metadata.csv", table)).parent

    assert labels(pack(["batch0", "batch1"])) == ["ash", "elm"] * 2
    both = pack(["north", "south"])
    assert "labels_from: label_files" in refusal(both)
    assert labels(both, labels_from="label_files") == ["ash", "elm"] * 2
    assert labels(both, labels_from="top_folder") == ["north", "north", "south", "south"]
    assert not read_dataset(Dataset(path=both), needs_labels=False).notes


def test_json_beside_each_image_as_img2dataset_writes_it():
    for row in range(4):
        put(f"set/0000{row // 2}/{row}.jpg")
        put(f"set/0000{row // 2}/{row}.json", json.dumps({"label": row % 2, "url": "x"}))
    assert labels("set") == ["0", "1"] * 2
    put("set/00000/0.json", '{"label": 1, "url": "changed"}')
    assert labels("set")[0] == "1"


def test_class_folders_that_agree_with_their_metadata_keep_their_names():
    images("set/ash/a.png", "set/elm/a.png")
    put("set/metadata.csv", "file_name,label\nash/a.png,1\nelm/a.png,0\n")
    assert labels("set") == ["ash", "elm"] and not notes("set")


def test_metadata_that_cannot_be_read_never_leaves_a_set_unlabelled():
    images("flat/a.png", "nested/ash/a.png", "nested/oak/a.png")
    for folder in ("flat", "nested"):
        put(f"{folder}/metadata.csv", "label,photo\nelm,a.png\n")
    assert "metadata.csv" in refusal("flat") and labels("flat", labelled=False) == [None]
    assert labels("nested") == ["ash", "oak"] and "metadata file is not used" in notes("nested")


def test_unlabelled_images_beside_something_like_labels():
    images("set/a.png", "set/b.png")
    put("set/_annotations.coco.json", "{}")
    assert "_annotations.coco.json may hold labels" in notes("set")
    assert not notes("set", labelled=False)


@pytest.mark.parametrize(
    ("folders", "said", "option", "classes"),
    [
        (
            "q/quarry q/quay w/wharf/inside",
            "initials",
            "folder_path",
            ("q/quarry", "q/quay", "w/wharf/inside"),
        ),
        ("train/good test/good test/bent ground_truth/bent", "splits", "parent_folder", ("bent", "good")),
        ("seg_train/sea seg_test/sea seg_pred", "splits", "parent_folder", ("sea", "seg_pred")),
        (
            "photo/dog photo/cat sketch/dog sketch/cat",
            "share the subfolders",
            "parent_folder",
            ("cat", "dog"),
        ),
        ("part_1 part_2", "batches", "top_folder", ("part_1", "part_2")),
    ],
)
def test_top_folders_that_are_not_classes(folders, said, option, classes):
    images(*(f"set/{folder}/a.png" for folder in folders.split()))
    assert said in refusal("set")
    assert read("set", labels_from=option).classes.names == classes and not notes("set", labels_from=option)


@pytest.mark.parametrize(
    "folders", ["bus train tram", "a b c", "n01/images n02/images", "00000 00001", "mask no_mask"]
)
def test_ordinary_class_folders_give_no_note(folders):
    images(*(f"set/{folder}/a.png" for folder in folders.split()))
    assert not notes("set")


def test_folders_that_are_no_class_or_one_class():
    images("set/heron/a.png", "set/stork/a.png", "set/_unlabeled/a.png", "two/Cat/a.png", "two/cat/b.png")
    assert "may not be a class" in refusal("set")
    assert (
        labels("set", exclude="_unlabeled/*")
        == labels("set", classes=["heron", "stork"])
        == ["heron", "stork"]
    )
    assert "look like one class" in refusal("two")
    assert labels("two", labels_from="top_folder") == ["Cat", "cat"]


def test_masks_among_the_images_as_in_busi():
    images("set/benign/benign (1).png", "set/benign/benign (1)_mask.png", "set/normal/normal (1).png")
    assert "exclude: '*_mask.*'" in notes("set")
    assert len(read("set", exclude="*_mask.*")) == 2
    images("other/a/ski_mask.png", "other/b/ski_pole.png")
    assert not notes("other")
    assert "matches no image" in refusal("set", exclude="*_msk.*")


def test_severities_named_by_strength_as_in_imagenet_c_bar():
    images(*(f"bar/plasma/{level}/n01/a.png" for level in ("0.80", "10.00", "2.50")), "bar/docs/a.png")
    sets = list(read_corrupted(Dataset(path="bar"), [1, 3]))
    assert [(kind, level, Path(listing.files[0]).parts[-3]) for kind, level, listing in sets] == [
        ("plasma", 1, "0.80"),
        ("plasma", 3, "10.00"),
    ]
    assert "docs" in sets[0][2].notes[0]


RAMP = np.arange(4096, dtype=np.uint16).reshape(64, 64)


def levels(path, **options):
    listing = read(path, **options)
    return len(np.unique(picture(listing, *next(read_bytes(listing)))))


def colour_png(values):
    """Encode (H, W, 3) values with 16 bits a channel, which Pillow cannot."""
    header = struct.pack(">2I5B", values.shape[1], len(values), 16, 2, 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in values))
    chunks = [b"IHDR" + header, b"IDAT" + lines, b"IEND"]
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_twelve_bit_grey_needs_its_range():
    put("set/a.png", png(RAMP))
    assert "17 levels" in refusal("set") and "pixel_range: [0, 4095]" in refusal("set")
    assert (levels("set", pixel_range=[0, 4095]), levels("set", pixel_range=[0, 65535])) == (256, 17)
    put("set/bright.png", png(RAMP * 16))
    assert len(read("set")) == 2  # one dark frame among bright ones is a dark frame


def test_twelve_bit_colour_is_refused_with_or_without_a_range():
    put("dim/a.png", twelve_bits := colour_png(np.dstack([RAMP] * 3)))
    put("full/a.png", colour_png(np.dstack([RAMP * 16] * 3)))
    assert "save them with 8 bits" in refusal("dim") and "cannot apply" in refusal(
        "dim", pixel_range=[0, 4095]
    )
    assert levels("full") == 256
    with pytest.raises(InputError, match="cannot apply"):
        decode(twelve_bits, "a.png", Decoding(pixel_range=(0, 4095)))


def test_a_pattern_of_images_reads_as_part_of_its_folder():
    images("set/ash/a.png", "set/ash/b.jpg", "set/elm/c.png")
    listing = read("set/*/*.png")
    assert (list(listing.paths), list(listing.labels)) == (["ash/a.png", "elm/c.png"], ["ash", "elm"])
    assert list(read("set/ash/*").paths) == ["a.png", "b.jpg"]


def test_a_code_fence_is_skipped_and_a_totals_row_or_a_nul_is_named():
    images("a.png", "b.png")
    table = "path,label,weight\na.png,ash,1\nb.png,elm,1\n"
    assert labels(put("fenced.csv", f"```csv\n{table}```\n")) == ["ash", "elm"]
    assert "Total" in refusal(put("totals.csv", f"{table}Total,,2\n"))
    assert "line 2 has a NUL" in refusal(put("nul.csv", table.replace("1", "1\0", 1)))


def test_one_picture_in_two_class_folders():
    put("set/elm/b.png", Path(put("set/ash/a.png")).read_bytes())
    assert "ash/a.png and elm/b.png" in next(content_notes(read("set"), labels_are_used=True))


# Shards and Parquet


def test_webdataset_fields_with_dots():
    assert labels(tar("a.tar", "s1.input.jpg", ("s1.cls", "3"), "s2.input.jpg", ("s2.output.cls", "4"))) == [
        "3",
        "4",
    ]
    masked = tar("b.tar", "s1.jpg", "s1.seg.png", "s2.jpg", "s2.seg.png")
    assert list(read(masked).paths) == ["s1.jpg", "s2.jpg"] and "s1.seg.png" in notes(masked)
    stereo = tar("c.tar", "s1.left.jpg", "s1.right.jpg", ("s1.cls", "0"))
    assert "path_column: left.jpg" in notes(stereo)
    assert list(read(stereo, path_column="right.jpg").paths) == ["s1.right.jpg"]


def test_dots_that_are_not_fields():
    numbered = tar("a.tar", "cat.1.jpg", ("cat.1.cls", "0"), "cat.2.jpg", ("cat.2.cls", "1"), "cat.3.jpg")
    assert "cat.3.jpg in" in refusal(numbered)
    assert labels(numbered, exclude="*3.jpg") == ["0", "1"] and not notes(numbered, exclude="*3.jpg")


def test_a_repeated_key():
    assert labels(tar("a.tar", "s.jpg", ("s.cls", "0"), "s.jpg", ("s.cls", "1"))) == ["0", "1"]
    updated = tar("b.tar", "ash/a.jpg", "elm/a.jpg", "ash/a.jpg")
    assert len(read(updated)) == 2 and "replaced by a later one" in notes(updated)


def test_answers_that_the_release_cached_are_not_served(monkeypatch):
    monkeypatch.setattr(fingerprints, "_is_old_enough", lambda stamps, _: np.ones(len(stamps), bool))
    file = Path(tar("a.tar", "s1.input.jpg", ("s1.cls", "3"))).absolute()
    stale = {"paths": ["s1.input.jpg"], "labels": [None], "places": [[512, 9]], "others": []}
    fingerprints.cached_by_file(
        str(file), ["archive", 2, None, None, None], lambda: (stale, np.zeros((1, 16), np.uint8))
    )
    assert labels(file) == ["3"]
    assert read(file).report == read(file).report


def test_shards_beside_their_parquet_metadata():
    tar("crawl/00000.tar", "a.jpg", ("a.cls", "1"))
    parquet("crawl/00000.parquet", key=["a"])
    assert labels("crawl") == ["1"] and not notes("crawl")
    assert "`*.tar`" in refusal("crawl/0*")


@pytest.mark.parametrize("other", ["valid-0", "dev-0", "eval-0", "Test", "extra-00000-of-00001"])
def test_parquet_splits_never_merge(other):
    for name in ("train-00000-of-00002", other):
        parquet(f"hub/{name}.parquet", image=[png()], label=[0])
    assert "several splits" in refusal("hub")
    assert "several splits" in notes("hub/*.parquet")
    assert "Only 1 of the 2 parts" in notes("hub/train-*")


def test_one_picture_beside_parquet_and_a_backup_beside_pictures():
    parquet("hub/data/train.parquet", image=[png(), png()], label=[0, 1])
    images("hub/preview.png", "set/ash/a.png", "set/elm/a.png")
    assert labels("hub") == ["0", "1"] and "preview.png" in notes("hub")
    tar("set/backup.tar", "x/a.png", "y/a.png")
    assert labels("set") == ["ash", "elm"] and "backup.tar" in notes("set")


def test_parquet_class_names_under_a_label_space():
    columns = {"image": [png(), png()], "label": [0, 1]}
    subset = ["n02102040", "n03888257"]
    assert labels(parquet("a.parquet", subset, **columns), label_space="imagenet-1k") == subset
    assert "not ImageNet's" in refusal(
        parquet("b.parquet", ["springer", "parachute"], **columns), label_space="imagenet-1k"
    )
    whole = parquet("c.parquet", [f"name {number}" for number in range(1000)], **columns)
    assert labels(whole, label_space="imagenet-1k") == ["n01440764", "n01443537"]


def test_parquet_with_paths_and_no_bytes():
    images("a.png", "b.png")
    cells = pa.array(
        [{"bytes": None, "path": name} for name in ("b.png", "a.png")],
        pa.struct({"bytes": pa.binary(), "path": pa.string()}),
    )
    listing = read(parquet("a.parquet", ["ash", "elm"], image=cells, label=[1, 0]))
    assert list(zip(listing.paths, listing.labels, strict=True)) == [("b.png", "elm"), ("a.png", "ash")]


def test_parquet_columns_that_are_not_read():
    file = parquet("a.parquet", image=[png(), png()], species=["ash", "elm"], split=["train", "test"])
    assert "several splits" in notes(file, labelled=False) and "label_column" in refusal(file)
    listing = read(file, label_column="species", where={"split": "test"})
    assert list(listing.labels) == ["elm"] and not listing.notes and len(list(read_bytes(listing))) == 1


def test_medmnists_arrays():
    pixels = np.random.default_rng(0).integers(0, 256, (3, 28, 28), np.uint8)
    np.savez_compressed(
        "a.npz", train_images=pixels[:2], train_labels=[[0], [1]], val_images=pixels[2:], val_labels=[[4]]
    )
    assert "array: train_images" in refusal("a.npz")
    listing = read("a.npz", array="val_images")
    assert list(listing.labels) == ["4"]
    np.testing.assert_array_equal(np.array(picture(listing, *next(read_bytes(listing))))[..., 0], pixels[2])
    np.save("x_train.npy", pixels)
    np.save("y_train.npy", [0, 1, 2])
    assert "y_train.npy beside them" in notes("x_train.npy")


def test_cifars_pickles_point_to_the_binary_batches():
    put("cifar-10-batches-py/data_batch_1", pickle.dumps({}))
    assert "binary version" in refusal("cifar-10-batches-py")
    assert "binary version" in refusal("cifar-10-batches-py/data_batch_1")


# Lists and manifests

MANIFESTS = {
    "kaggle.csv": ("id,label\nk1,1\nk2,2\n", {"root": "im/x"}),
    "isic.csv": ("image,1,2,UNK\nk1,1.0,0.0,0.0\nk2,0.0,1.0,0.0\n", {"root": "im/x"}),
    "ham10000.csv": ("lesion_id,image_id,dx\nL1,k1,1\nL1,k2,2\n", {"root": "im", "label_column": "dx"}),
    "nih.csv": (
        "Image Index,Finding Labels,Age,\nk1.jpg,1,50,\nk2.jpg,2,51,\n",
        {"root": "im", "label_column": "Finding Labels"},
    ),
    "places.txt": ("/x/k1.jpg 1\n/x/k2.jpg 2\n", {"root": "im"}),
    "waterbirds.csv": (
        "img_id,img_filename,y,place\n1,x/k1.jpg,1,/a/1.jpg\n2,x/k2.jpg,2,/a/2.jpg\n",
        {"root": "im", "label_column": "y"},
    ),
    "gtsrb.csv": ("Filename;Width;Roi.X1;ClassId\nk1.jpg;53;6;1\nk2.jpg;42;5;2\n", {"root": "im/x"}),
    "ebay.txt": ("image_id class_id super_class_id path\n1 1 1 im/x/k1.jpg\n2 2 1 im/x/k2.jpg\n", {}),
    "mxnet.lst": ("95\t1.000000\tim/x/k1.jpg\n7\t2.000000\tim/x/k2.jpg\n", {}),
    "aircraft.txt": ("k1 1\nk2 2\n", {"root": "im/x"}),
    "pets.txt": (
        "#Image CLASS-ID SPECIES\nk1 1 1\nk2 2 1\n",
        {"root": "im/x", "path_column": 1, "label_column": 2},
    ),
    "food.json": ('{"1": ["x/k1"], "2": ["x/k2"]}', {"root": "im"}),
    "coop.json": (
        '{"train": [["x/k1.jpg", 0, "1"], ["x/k2.jpg", 1, "2"]], "test": [["no.jpg", 0, "1"]]}',
        {"root": "im", "where": {"split": "train"}, "label_column": 3},
    ),
    "mapping.json": ('{"x/k1.jpg": 1, "x/k2.jpg": 2.0}', {"root": "im"}),
    "metadata.jsonl": (
        '{"file_name": "im/x/k1.jpg", "label": 1}\n{"file_name": "im/x/k2.jpg", "label": [2]}\n',
        {},
    ),
    "floats.csv": (
        "path,label,fold\nim/x/k1.jpg,1,1.0\nno.jpg,1,0.0\nim/x/k2.jpg,2,1.0\n",
        {"where": {"fold": 1}},
    ),
    "truth.csv": (
        "path,label,ok\nim/x/k1.jpg,1,1\nno.jpg,1,0\nim/x/k2.jpg,2,TRUE\n",
        {"where": {"ok": True}},
    ),
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_manifests_of_public_sets(name):
    images("im/x/k1.jpg", "im/x/k2.jpg")
    text, options = MANIFESTS[name]
    listing = read(put(name, text), **options)
    assert [Path(file).name for file in listing.files] == ["k1.jpg", "k2.jpg"] and list(listing.labels) == [
        "1",
        "2",
    ]


def test_cubs_numbered_list():
    images("images/001.Heron/a.jpg", "images/002.Stork/a.jpg")
    put("images.txt", "1 001.Heron/a.jpg\n2 002.Stork/a.jpg\n")
    assert "labels_from: parent_folder" in notes("images.txt", root="images")
    assert labels("images.txt", root="images", labels_from="parent_folder") == ["001.Heron", "002.Stork"]
    put("image_class_labels.txt", "2 20\n1 10\n")
    put("train_test_split.txt", "1 0\n2 1\n")
    assert labels("images.txt", root="images", where={"is_training_image": 1}) == ["20"]


def test_a_name_that_starts_with_a_number_is_still_a_name():
    assert list(read(put("list.txt", put("1 heron.jpg") + "\n")).paths) == ["1 heron.jpg"]


def test_one_hot_columns_of_which_one_is_named_like_a_label():
    images("a.jpg", "b.jpg", "c.jpg")
    file = put(
        "_classes.csv", "filename, decoy, target, other\na.jpg, 1, 0, 0\nb.jpg, 0, 1, 0\nc.jpg, 0, 0, 1\n"
    )
    assert labels(file) == ["decoy", "target", "other"]
    assert labels(file, label_column="target") == ["0", "1", "0"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        (
            "a.csv",
            "path,label\nim/a.jpg,ash\nim/a.jpg,elm\n",
            "line 3: im/a.jpg has the label 'elm', but 'ash' on line 2",
        ),
        ("a.csv", "path,ash,elm\nim/a.jpg,1,0\nim/b.jpg,1,1\n", "one-hot labels, but line 3 marks 2"),
        ("a.csv", "id,species\nim/a,ash\n", "which of species holds the labels"),
        ("a.csv", "serial,label\na,ash\n", "holds the images' paths. Name it with `path_column:`"),
        ("a.csv", "id,label\na,ash\n", "which seems to be"),
        ("a.csv", "id,label\nim/b,ash\n", "could be any of"),
        ("a.csv", "path,label\nim/A.JPG,ash\n", "has a.jpg, which differs"),
        ("a.csv", "path,label\nhttps://example.org/a.jpg,ash\n", "These are addresses"),
        ("a.txt", "im/b.jpg0\nim/a.jpg 1\n", "line 1: expected an image's path"),
        ("a.jsonl", '{"file": "im/a.jpg", "label": [1, 2]}', "holds several values"),
        ("a.json", '{"a": 1}', "Cannot tell how"),
        ("a.xlsx", "", "as CSV"),
    ],
)
def test_a_refusal_names_the_true_cause(name, text, cause):
    images("im/a.jpg", "im/b.jpg", "im/b.png")
    assert cause in refusal(put(name, text))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("img001 3\nimg002 4\na.jpg 1\n", "2 lines, above the first image"),
        ("a.jpg 1\na.jpg 1\n", "repeats an image on 1 line"),
        ("path,label,split\na.jpg,1,train\nb.jpg,1,test\n", "several splits"),
    ],
)
def test_what_a_list_leaves_in_doubt_is_said(text, said):
    images("a.jpg", "b.jpg")
    assert said in notes(put("a.csv", text))


@pytest.mark.parametrize(
    ("label", "said"),
    [("Effusion|Mass", "several labels"), ("Mass Mass", "several labels"), ("NaN", "lack of a label")],
)
def test_a_label_that_is_no_class_is_refused_until_it_is_confirmed(label, said):
    images("a.jpg", "b.jpg")
    assert said in refusal(put("a.csv", f"path,label\na.jpg,Mass\nb.jpg,{label}\n"))
    assert labels("a.csv", labels_from="label_files") == ["Mass", label]


def test_coco_with_two_classes_in_an_image():
    coco = {
        "images": [{"id": 1, "file_name": put("a.jpg")}],
        "categories": [{"id": 1, "name": "ash"}, {"id": 2, "name": "elm"}],
        "annotations": [{"image_id": 1, "category_id": 1}, {"image_id": 1, "category_id": 2}],
    }
    assert "a.jpg in ash, elm" in refusal(put("coco.json", json.dumps(coco)))
    assert len(read_dataset(Dataset(path="coco.json"), needs_labels=False)) == 1
