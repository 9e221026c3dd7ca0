"""Properties of every reader: all that is present is used or reported, and formats agree on the labels."""

import io
import json
import struct
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from farfield.errors import InputError
from farfield.features.data.decoding import picture, read_bytes
from farfield.features.data.options import Dataset
from farfield.features.data.reader import read_dataset

NAMES = ["ash", "Red Oak", "été", "n01440764", "7", "12", "st. john's", "猫"]
STRAYS = ["README.md", ".DS_Store", "ash/scan.dcm", "ash/IMG_1", "notes.txt", "__MACOSX/a.png", "x/y.xml"]
sets = st.lists(st.sampled_from(NAMES), min_size=2, max_size=7)
strays = st.lists(st.sampled_from(STRAYS), unique=True, max_size=3)


def pixels(row):
    """Draw a picture whose pixels all hold the row's number."""
    return np.full((32, 32, 3), row, np.uint8)


def png(row):
    Image.fromarray(pixels(row)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def class_folders(labels):
    return {f"{label}/{row}.png": png(row) for row, label in enumerate(labels)}


def flat(labels):
    return {f"{row}.png": png(row) for row in range(len(labels))}


def with_metadata(labels):
    lines = [json.dumps({"file_name": f"{row}.png", "label": label}) for row, label in enumerate(labels)]
    return flat(labels) | {"metadata.jsonl": "\n".join(lines).encode()}


def with_json_beside(labels):
    return flat(labels) | {
        f"{row}.json": json.dumps({"label": label}).encode() for row, label in enumerate(labels)
    }


def with_cls_beside(labels):
    return flat(labels) | {f"{row}.cls": label.encode() for row, label in enumerate(labels)}


def write_tree(folder, files, container):
    if container == "folder":
        for name, data in files.items():
            (folder / "set" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "set" / name).write_bytes(data)
        return folder / "set"
    if container == "zip":
        with zipfile.ZipFile(folder / "set.zip", "w") as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return folder / "set.zip"
    with tarfile.open(folder / "set.tar", "w") as tar:
        for name, data in files.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return folder / "set.tar"


def labels_by_picture(listing):
    return {
        picture(listing, row, data).getpixel((0, 0))[0]: listing.labels[row]
        for row, data in read_bytes(listing)
    }


def reported(listing, *units):
    return sum(item.count for item in listing.report.left_out if item.unit in units)


def wanted_rows(labels, narrow):
    return {row: label for row, label in enumerate(labels) if not narrow or label == labels[0]}


@pytest.mark.parametrize("container", ["folder", "zip", "tar"])
@pytest.mark.parametrize("layout", [class_folders, with_metadata, with_json_beside, with_cls_beside])
@settings(max_examples=12)
@given(labels=sets, extra=strays, narrow=st.booleans())
def test_every_file_of_a_tree_is_used_or_reported(container, layout, labels, extra, narrow):
    files = layout(labels) | dict.fromkeys(extra, b"x")
    with tempfile.TemporaryDirectory() as folder:
        path = write_tree(Path(folder), files, container)
        listing = read_dataset(Dataset(path=path, classes=labels[:1] if narrow else None))
        assert labels_by_picture(listing) == wanted_rows(labels, narrow)
    assert len(listing) + listing.report.label_files + reported(listing, "file", "image") == len(files)


LINES = {
    "list.txt": (None, lambda row, label: f"{row}.png {label}"),
    "ids.txt": (None, lambda row, label: f"{row}\t{label}"),
    "a.csv": ("path,label,note", lambda row, label: f"{row}.png,{label},x"),
    "b.csv": ("class;id", lambda row, label: f"{label};{row}"),
    "c.tsv": ("label\tfname", lambda row, label: f"{label}\t./{row}.png"),
    "d.jsonl": (None, lambda row, label: json.dumps({"image": f"{row}.png", "label": label})),
}


@pytest.mark.parametrize("name", LINES)
@settings(max_examples=12)
@given(labels=sets, comments=st.integers(0, 2), titled=st.booleans(), narrow=st.booleans())
def test_every_line_of_a_list_is_used_or_reported(name, labels, comments, titled, narrow):
    header, line = LINES[name]
    lines = [line(row, label) for row, label in enumerate(labels)]
    if not name.endswith(".jsonl"):
        title = ["My trees"] * (titled and name != "ids.txt")
        lines = [*title, *filter(None, [header]), *lines, *["# checked"] * comments]
    with tempfile.TemporaryDirectory() as folder:
        path = write_tree(Path(folder), flat(labels) | {name: "\n\n".join(lines).encode()}, "folder") / name
        listing = read_dataset(Dataset(path=path, classes=labels[:1] if narrow else None))
        assert labels_by_picture(listing) == wanted_rows(labels, narrow)
    assert len(listing) + bool(header) + reported(listing, "line", "image") == len(lines)
    assert reported(listing, "column") == (name == "a.csv")


def write_container(folder, kind, labels):
    """Write a set as one file. Return it, its options, and its number of unused columns or arrays."""
    names = sorted(set(labels), reverse=True)
    codes = np.array([names.index(label) for label in labels], np.uint8)
    images, rows = np.array([pixels(row) for row in range(len(labels))]), range(len(labels))
    file = write_tree(folder, flat(labels), "folder") / kind
    if kind == "bytes.parquet":
        pq.write_table(pa.table({"image": [png(row) for row in rows], "Label": labels, "note": labels}), file)
    elif kind == "paths.parquet":
        pq.write_table(
            pa.table({"file": [f"{row}.png" for row in rows], "label": labels, "note": labels}), file
        )
    elif kind == "coco.json":
        coco = {
            "images": [{"id": row + 5, "file_name": f"{row}.png"} for row in rows],
            "categories": [{"id": code, "name": name} for code, name in enumerate(names)],
            "annotations": [{"image_id": row + 5, "category_id": int(codes[row])} for row in reversed(rows)],
        }
        file.write_text(json.dumps(coco))
    elif kind == "one-hot.csv":
        lines = [
            ["filename", *names, "yew"],
            *([f"{row}.png", *(str(int(labels[row] == name)) for name in names), "0"] for row in rows),
        ]
        file.write_text("\n".join(map(",".join, lines)), encoding="utf-8")
        return file, {}, 0
    elif kind == "a.npz":
        np.savez_compressed(file, images=images, labels=np.array(labels), note=codes)
    elif kind == "a.npy":
        np.save(file, images)
        np.save(file.with_name("labels.npy"), codes)
    elif kind == "a.bin":
        file.write_bytes(b"".join(bytes([codes[row]]) + images[row].tobytes() for row in rows))
    else:
        file.write_bytes(struct.pack(">4I", 2051, len(labels), 32, 32) + images[..., 0].tobytes())
        file.with_name("labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 2049, len(labels)) + codes.tobytes()
        )
    return (
        (file, {"class_names": names}, 0)
        if kind in ("a.npy", "a.bin", "images-idx3-ubyte")
        else (file, {}, 1)
    )


CONTAINERS = [
    "bytes.parquet",
    "paths.parquet",
    "coco.json",
    "one-hot.csv",
    "a.npz",
    "a.npy",
    "a.bin",
    "images-idx3-ubyte",
]


@pytest.mark.parametrize("kind", CONTAINERS)
@settings(max_examples=8)
@given(labels=sets, narrow=st.booleans())
def test_every_row_and_column_of_a_container_is_used_or_reported(kind, labels, narrow):
    with tempfile.TemporaryDirectory() as folder:
        file, options, unused = write_container(Path(folder), kind, labels)
        listing = read_dataset(Dataset(path=file, classes=labels[:1] if narrow else None, **options))
        assert labels_by_picture(listing) == wanted_rows(labels, narrow)
    assert len(listing) + reported(listing, "image") == len(labels)
    assert reported(listing, "column", "array") == unused


@pytest.mark.parametrize("kind", [*CONTAINERS, "zip", "tar"])
def test_a_damaged_file_is_read_or_refused_with_a_message(tmp_path, kind):
    labels = ["ash", "elm", "ash"]
    file = (
        write_tree(tmp_path, with_json_beside(labels), kind)
        if kind in ("zip", "tar")
        else write_container(tmp_path, kind, labels)[0]
    )
    whole, dice, refusals = file.read_bytes(), np.random.default_rng(0), 0
    for trial in range(40):
        data = np.frombuffer(whole, np.uint8).copy()
        data[dice.integers(0, len(data) if trial % 2 else min(len(data), 150), 3)] = dice.integers(0, 256, 3)
        file.write_bytes(data[: len(data) if trial % 5 else dice.integers(len(data))].tobytes())
        try:
            read_dataset(Dataset(path=file))
        except InputError:
            refusals += 1
    assert refusals
