"""Every container and every command reads the same data in the same way."""

import csv
import io
import json
import os
import re
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import farfield
from farfield.errors import InputError
from farfield.features.data.fingerprints import file_digests
from farfield.features.data.options import Dataset, Decoding
from farfield.features.data.reader import read_dataset
from farfield.features.data.selection import hold_out
from farfield.monitoring.batches import scan_batches
from farfield.study import load_study
from farfield.study.entries import describe_dataset, parse_dataset, read_entries, read_single_set
from farfield.study.inputs import scan_inputs
from support import TINY, cli, draw


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def png(seed):
    draw(seed, size=8).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write(path, files):
    """Write files as a zip, a tar or a folder, by the path's suffix."""
    files = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if path.endswith(".zip"):
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in files.items():
                archive.writestr(name, data)
    elif path.endswith(".tar"):
        with tarfile.open(path, "w") as archive:
            for name, data in files.items():
                (member := tarfile.TarInfo(name)).size = len(data)
                archive.addfile(member, io.BytesIO(data))
    else:
        for name, data in files.items():
            Path(path, name).parent.mkdir(parents=True, exist_ok=True)
            Path(path, name).write_bytes(data)
    return path


def read(path, **options):
    return read_dataset(Dataset(path=path, **options))


def as_csv(*rows):
    csv.writer(buffer := io.StringIO()).writerows(rows)
    return buffer.getvalue()


TREES = [
    f"{layout}{suffix}"
    for layout in ("classes", "metadata", "cls", "json")
    for suffix in ("", ".zip", ".tar")
]
LISTS = ["list.csv", "list.txt", "list.json", "paths.parquet"]
CONTAINERS = [*TREES, *LISTS, "bytes.parquet", "pixels.npz", "pixels.npy"]


def container(kind, labels):
    """Write one image for each label, and return the set's path."""
    flat = {f"{row}.png": png(row) for row in range(len(labels))}
    pairs = list(zip(flat, labels, strict=True))
    if kind in TREES:
        layouts = {
            "classes": {f"{label}/{name}": flat[name] for name, label in pairs},
            "metadata": flat | {"metadata.csv": as_csv(("file_name", "label"), *pairs)},
            "cls": flat | {f"{row}.cls": label for row, label in enumerate(labels)},
            "json": flat | {f"{row}.json": json.dumps({"label": text}) for row, text in enumerate(labels)},
        }
        return write(f"set{Path(kind).suffix}", layouts[Path(kind).stem])
    path = f"{write('set', flat)}/{kind}"
    pixels = np.array([draw(row, size=8) for row in range(len(labels))])
    if kind == "list.csv":
        Path(path).write_text(as_csv(("path", "label"), *pairs))
    elif kind == "list.txt":
        Path(path).write_text("".join(f"{name} {label}\n" for name, label in pairs))
    elif kind == "list.json":
        Path(path).write_text(json.dumps(dict(pairs)))
    elif kind == "paths.parquet":
        pq.write_table(pa.table({"path": list(flat), "label": labels}), path)
    elif kind == "bytes.parquet":
        pq.write_table(pa.table({"image": list(flat.values()), "label": labels}), path)
    elif kind == "pixels.npz":
        np.savez(path, images=pixels, labels=labels)
    else:
        np.save(path, pixels)
        np.save("set/labels.npy", labels)
    return path


def study_classes(entry):
    """Return train's classes as `run` and `plan` read them."""
    study = load_study({"models": [TINY], "train": entry, "val": write("val", {"0.png": png(99)})})
    return scan_inputs(study).images["train"].labels.names


def precomputed_classes(entry):
    np.save("val.npy", np.ones((1, 5)))
    study = load_study({"models": [{"name": "m", "embeddings": {"train": entry, "val": "val.npy"}}]})
    inputs = scan_inputs(study)
    if inputs.faults:
        raise InputError(inputs.faults["m"])
    return inputs.embeddings["m"]["train"].labels.names


LOOKALIKE, NO_CLASS = "Spell one class one way", "1 sample without a class"
CASES = {
    # The labels, the classes of a study or its refusal, and the classes of `embed`, which refuses nothing.
    "thousands": (["10", "10,000", "50", "50,000"], *[("10", "10,000", "50", "50,000")] * 2),
    "signs": (["+", "0", "-"], *[("0", "+", "-")] * 2),
    "floats": (["3.0", "4", "3"], *[("3", "4")] * 2),
    "case": (["A", "a"], LOOKALIKE, ()),
    "zeros": (["01", "1"], LOOKALIKE, ()),
    "points": (["10", "10.000"], LOOKALIKE, ()),
    "minus one": (["-1", "3.0", "4"], NO_CLASS, ("3", "4")),
}


def assert_outcome(classes_of, expected):
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            classes_of()
    else:
        assert tuple(classes_of()) == expected


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", CONTAINERS)
def test_the_same_labels_give_the_same_classes_in_every_container_and_command(kind, case):
    labels, expected, for_embed = CASES[case]
    path = container(kind, labels)
    assert_outcome(lambda: study_classes(path), expected)
    assert_outcome(lambda: describe_dataset("train", path, needs_labels=True)[2], expected)
    embedded, notes = read_single_set(parse_dataset(path), for_training=False)
    assert embedded.labels.names == for_embed
    assert any(LOOKALIKE in note for note in notes) == (expected == LOOKALIKE)

    (scored,) = read_entries([path], Decoding())
    digests = file_digests(list(scored.files), path) if scored.storage == "files" else scored.digests
    np.testing.assert_array_equal(digests, embedded.listing.digests)
    if (kind in TREES and not kind.endswith(".zip")) or kind == "bytes.parquet":  # what a batch may hold
        Path("watched/day").mkdir(parents=True)
        Path(path).rename(f"watched/day/{Path(path).name}")
        batch = scan_batches(Path("watched"), Decoding()).batches["day"]
        assert batch.listing.content == embedded.listing.content


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", ["npz", "parquet", "txt"])
def test_precomputed_embeddings_follow_the_same_rule(kind, case):
    labels, expected, _ = CASES[case]
    rows = np.eye(len(labels), 5)
    np.savez("a.npz", embedding=rows, label=labels)
    pq.write_table(pa.table({"embedding": list(rows), "label": labels}), "a.parquet")
    Path("a.txt").write_text("\n".join(labels))
    entry = {"path": "a.npz", "labels": "a.txt"} if kind == "txt" else {"path": f"a.{kind}"}
    assert_outcome(lambda: precomputed_classes(entry), expected)
    if case == "case":
        assert precomputed_classes(entry | {"labels_from": "label_files"}) == ("A", "a")


def test_the_commands_print_those_classes():
    path = container("list.csv", ["10", "10,000", "3.0"] * 2)
    for status, out, _ in (cli("init", path, "-o", "s.yaml"), plan_of(path)):
        assert not status and "6 images in 3 classes (3, 10, 10,000)" in out
    features = farfield.embed(path, TINY, "store", workers=1, quiet=True)
    assert list(features.label.values) == ["10", "10,000", "3"] * 2


def plan_of(path):
    val = write("val", {"0.png": png(99)})
    Path("tiny.yaml").write_text(json.dumps({"models": [TINY], "train": path, "val": val}))
    return cli("plan", "tiny.yaml")


@pytest.mark.parametrize("kind", CONTAINERS)
def test_the_option_that_a_refusal_names_keeps_lookalikes_apart(kind):
    path = container(kind, ["A", "a"])
    with pytest.raises(InputError) as raised:
        read(path)
    source = re.search(r"`labels_from: (\w+)`", str(raised.value))[1]
    assert (
        list(read(path, labels_from=source).labels)
        == list(read(path, classes=["A", "a"]).labels)
        == ["A", "a"]
    )


@pytest.mark.parametrize(
    "kind", [kind for kind in CONTAINERS if not kind.startswith(("classes", "list.txt"))]
)
def test_an_empty_label_is_refused_wherever_labels_are_needed(kind):
    path = container(kind, ["ash", "", "elm"])
    with pytest.raises(InputError, match="the label is missing, for 1 image"):
        read(path)
    assert list(read(path, classes=["ash", "elm"]).labels) == ["ash", "elm"]
    assert len(read_dataset(Dataset(path=path), needs_labels=False)) == 3
    assert list(read_single_set(parse_dataset(path), for_training=False)[0].listing.labels) == [
        "ash",
        None,
        "elm",
    ]


@pytest.mark.parametrize("suffix", [".zip", ".tar"])
def test_each_archive_has_its_own_metadata(suffix):
    for part, label in enumerate(["cat", "dog"]):
        metadata = as_csv(("file_name", "label"), ("0.png", label), ("1.png", label))
        write(
            f"part-{part}{suffix}",
            {f"{n}.png": png(10 * part + n) for n in (0, 1)} | {"metadata.csv": metadata},
        )
    listing = read(f"part-*{suffix}")
    assert dict(zip(listing.paths, listing.labels, strict=True)) == {
        f"part-{part}{suffix}/{n}.png": label for part, label in enumerate(["cat", "dog"]) for n in (0, 1)
    }


def test_a_large_label_file_in_an_archive_is_read():
    record = json.dumps({"label": "ash", "polygon": list(range(3000))})
    for path in ("a.tar", "a.zip"):
        assert list(read(write(path, {"0.png": png(0), "0.json": record})).labels) == ["ash"]


def test_shards_that_share_a_name_get_paths_that_tell_them_apart():
    for part in (0, 1):
        write(f"shards/s-{part}.tar", {f"p{n}.png": png(10 * part + n) for n in range(4)})
    assert list(read("shards/s-0.tar").paths) == [f"p{n}.png" for n in range(4)]
    listing = read("shards")
    assert list(listing.paths[:3]) == ["s-0.tar/p0.png", "s-1.tar/p0.png", "s-0.tar/p1.png"]
    assert len(read("shards", exclude="p0*")) == 6 and len(read("shards", exclude="s-1.tar/*")) == 4
    _, held = hold_out(listing, Dataset(hold_out=0.25, group_pattern=r"\d"), len(listing))
    assert len(held) == 2 and len({Path(path).name for path in held.paths}) == 1

    first = farfield.embed("shards/s-1.tar", TINY, "store", workers=1, quiet=True).sel(path="p0.png")
    both = farfield.embed("shards", TINY, "store", workers=1, quiet=True)
    np.testing.assert_array_equal(both.sel(path="s-1.tar/p0.png").embedding, first.embedding)


def test_paths_that_one_container_or_two_lists_repeat():
    cells = [{"bytes": png(n), "path": "0.png"} for n in range(3)]
    pq.write_table(pa.table({"image": cells}), "a.parquet")
    assert list(read("a.parquet").paths) == ["0.png", "0.png#2", "0.png#3"]
    for seed, site in enumerate("ab"):
        write(f"sites/{site}", {"0.png": png(seed), "list.txt": "0.png 1\n"})
    assert list(read("sites/*/list.txt").paths) == ["a/0.png", "b/0.png"]


def test_a_shard_beside_a_preview_gives_every_command_the_same_images():
    write("watched/day/s-0.tar", {f"{n}.png": png(n) for n in range(5)})
    write("watched/day", {"preview.png": png(9)})
    listings = [
        read_entries(["watched/day"], Decoding())[0],
        scan_batches(Path("watched"), Decoding()).batches["day"].listing,
        read_single_set(parse_dataset("watched/day"), for_training=False)[0].listing,
    ]
    assert {listing.content for listing in listings} == {read("watched/day/s-0.tar").content}
    assert all("preview.png" in listing.notes[0] for listing in listings)


def test_a_batch_may_be_empty_or_oddly_named():
    for name in ("a\\b", "c*", os.fsdecode(b"caf\xe9")):
        write(f"watched/{name}", {"deep/0.png": png(0)})
        Path("watched", name, "empty").mkdir()
    write("watched/none", {"rows.npy": b""})
    scanned = scan_batches(Path("watched"), Decoding())
    assert [len(batch.listing) for batch in scanned.batches.values()] == [1, 1, 1, 0] and not scanned.faults
    assert not scanned.batches["c*"].notes


@pytest.mark.parametrize(
    "name", ["#recycle", "#snapshot", "@Recycle", "System Volume Information", "lost+found"]
)
def test_a_system_folder_is_neither_class_nor_batch(name):
    files = {"ash/0.png": png(0), "oak/0.png": png(1), f"{name}/oak/0.png": png(2)}
    for path in ("share", "share.zip"):
        assert list(read(write(path, files)).labels) == ["ash", "oak"]
    assert list(scan_batches(Path("share"), Decoding()).batches) == ["ash", "oak"]


@pytest.mark.parametrize(
    ("kind", "options", "refused"),
    [
        ("classes", {"seed": 3}, "seed"),
        ("classes", {"labelled": False, "labels_from": "top_folder"}, "labels_from"),
        ("classes", {"class_names": ["x", "y"]}, "class_names"),
        ("cls", {"labels_from": "top_folder"}, "labels_from"),
        ("list.csv", {"labels_from": "top_folder", "label_column": "label"}, "label_column"),
        ("list.csv", {"subfolder": "x"}, "subfolder"),
        ("bytes.parquet", {"root": "x"}, "root"),
        ("pixels.npy", {"labels_from": "top_folder"}, "labels_from"),
    ],
)
def test_an_option_without_effect_is_refused(kind, options, refused):
    with pytest.raises(InputError, match=f"`{refused}:` has no meaning"):
        read(container(kind, ["ash", "elm"]), **options)


@pytest.mark.parametrize(
    ("name", "text", "option"),
    [
        ("a.txt", "7 0.png\n7 1.png\n", {"path_column": 2, "label_column": 1}),
        ("a.csv", "id,photo,label\n1,0.png,7\n0,1.png,7\n", {"path_column": "photo"}),
        ("a.json", '[["0.png", 7, "x"], ["1.png", 7, "y"]]', {"label_column": 2}),
    ],
)
def test_what_the_manual_does_not_promise_needs_an_option(name, text, option):
    write(".", {"0.png": png(0), "1.png": png(1), name: text})
    with pytest.raises(InputError, match=next(iter(option))):
        read(name)
    listing = read(name, **option)
    assert list(zip(listing.paths, listing.labels, strict=True)) == [("0.png", "7"), ("1.png", "7")]


@pytest.mark.parametrize("path", ["a", "a.zip", "a.tar"])
def test_ambiguous_sidecars_matter_only_where_labels_are_used(path):
    write(path, {"0.png": png(0), "0.json": json.dumps({"label": "ash", "class": "elm"})})
    with pytest.raises(InputError, match="label_column"):
        read(path)
    assert len(read(path, labelled=False)) == len(read_dataset(Dataset(path=path), needs_labels=False)) == 1


@pytest.mark.parametrize(
    "outside", [{"test/0.cls": "3"}, {"test/metadata.csv": "file_name,label\n0.png,a\n0.png,b\n"}]
)
def test_label_files_outside_the_subfolder_are_not_read(outside):
    metadata = as_csv(("file_name", "label"), ("0.png", "cat"), ("1.png", "dog"))
    files = {
        "train/0.png": png(0),
        "train/1.png": png(1),
        "train/metadata.csv": metadata,
        "test/0.png": png(2),
    }
    assert list(read(write("a.zip", files | outside), subfolder="train").labels) == ["cat", "dog"]


def test_metadata_with_two_labels_for_an_image_yields_to_class_folders_but_not_to_batches():
    def tagged(first, second):
        rows = [("file_name", "label"), (f"{first}/0.png", "x"), (f"{first}/0.png", "y")]
        files = {f"{first}/0.png": png(0), f"{second}/0.png": png(1), "metadata.csv": as_csv(*rows)}
        return read(write(f"set-{first}", files))

    assert list(tagged("cat", "dog").labels) == ["cat", "dog"]
    with pytest.raises(InputError, match="two labels"):
        tagged("batch1", "batch2")


def test_class_names_are_taken_as_typed():
    write("a", {"0/0.png": png(0), "1/0.png": png(1)})
    assert list(read("a", class_names=["-1", "2.0"]).labels) == ["-1", "2.0"]


def test_embed_takes_a_list_of_files_or_a_pattern():
    write("photos", {f"{name}.png": png(n) for n, name in enumerate(["a", "b, c", "d"])})
    matched = farfield.embed("photos/*.png", TINY, workers=1, quiet=True)
    chosen = farfield.embed([Path("photos/d.png"), "photos/b, c.png"], TINY, workers=1, quiet=True)
    assert list(chosen.path.values) == ["photos/d.png", "photos/b, c.png"]
    np.testing.assert_array_equal(chosen.embedding, matched.embedding[[2, 1]])
    with pytest.raises(InputError, match=r"e\.png"):
        farfield.embed(["photos/a.png", "photos/e.png"], TINY)
