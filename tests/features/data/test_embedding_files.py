"""Embeddings as other tools save them. Each is read rightly, or its message names the cause."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from farfield.errors import InputError
from farfield.features.data.fingerprints import file_digest
from farfield.features.data.options import EmbeddingFile
from farfield.features.data.precomputed import inspect, read_blocks
from farfield.storage.zarrs import open_foreign

ROWS = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
LABELS = np.arange(60) % 3
KINDS = ["npz", "parquet", "tensor.parquet", "zarr", "pt", "safetensors"]


def save(file, **arrays):
    kind = file.name.partition(".")[2]
    if kind == "npz":
        np.savez(file, **arrays)
    elif kind == "zarr":
        zarr.save_group(file, **arrays)
    elif kind.endswith("parquet"):
        matrix = pa.FixedShapeTensorArray.from_numpy_ndarray if kind == "tensor.parquet" else list
        columns = {name: matrix(values) if values.ndim == 2 else values for name, values in arrays.items()}
        pq.write_table(pa.table(columns), file, row_group_size=7)
    else:
        tensors = {name: torch.tensor(values) for name, values in arrays.items()}
        (torch.save if kind == "pt" else save_file)(tensors, file)
    return file


def read(path, **options):
    return inspect(EmbeddingFile(path=path, **options), open_foreign)


def rows_of(file):
    blocks = list(read_blocks(file, "embedding", 16, open_foreign))
    assert {len(block) for block in blocks[:-1]} <= {16}
    return np.concatenate(blocks)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8)
@given(
    embedding=st.sampled_from(["embedding", "features", "feat_list", "pooled"]),
    label=st.sampled_from(["label", "Label", "class", "label_list", "y", "targets"]),
    extra=st.lists(st.sampled_from(["weight", "index"]), unique=True),
    cuts=st.lists(st.integers(1, 59), unique=True, max_size=2),
)
def test_every_array_is_used_or_reported_and_formats_agree(kind, embedding, label, extra, cuts):
    with tempfile.TemporaryDirectory() as folder:
        for number, rows in enumerate(np.split(np.arange(60), sorted(cuts))):
            arrays = {embedding: ROWS[rows], label: LABELS[rows] + 1} | dict.fromkeys(extra, rows + 1)
            save(Path(folder, f"part_{9 + number}.{kind}"), **arrays)
        file = read(f"{folder}/part_*")
        np.testing.assert_array_equal(rows_of(file), ROWS)
    assert list(file.labels.per_row()) == [str(code + 1) for code in LABELS]
    assert sum(item.count for item in file.report.left_out) == len(extra)


def test_one_file_keeps_its_digest_as_its_identity_and_another_array_does_not(tmp_path):
    file = save(tmp_path / "a.npz", embedding=ROWS, other=ROWS + 1)
    assert read(file).content == file_digest(str(file)) != read(file, array="other").content


def test_parts_in_a_folder_with_their_labels(tmp_path):
    for number, rows in enumerate(np.split(np.arange(60), 2)):
        np.save(tmp_path / f"img_emb_{number}.npy", ROWS[rows].astype(np.float16))
        np.save(tmp_path / f"labels_{number}.npy", LABELS[rows])
    assert "labels_0.npy, labels_1.npy beside them" in read(tmp_path).report.notes[0]
    file = read(tmp_path, labels=f"{tmp_path}/labels_*.npy")
    np.testing.assert_array_equal(rows_of(file), ROWS.astype(np.float16))
    np.testing.assert_array_equal(file.labels.codes, LABELS)
    np.save(tmp_path / "text_emb_0.npy", ROWS)
    with pytest.raises(InputError, match=r"several series of files: img_emb_\*.npy, text_emb_\*.npy"):
        read(tmp_path)


def test_labels_in_text_one_hot_or_under_an_unknown_name(tmp_path):
    np.save(tmp_path / "a.npy", ROWS)
    np.savetxt(tmp_path / "y.txt", LABELS)
    assert read(tmp_path / "a.npy", labels=tmp_path / "y.txt").labels.names == ("0", "1", "2")
    one_hot = save(tmp_path / "b.npz", embedding=ROWS, label=np.eye(3)[LABELS])
    np.testing.assert_array_equal(read(one_hot).labels.codes, LABELS)
    file = save(tmp_path / "c.parquet", embedding=ROWS, species=LABELS)
    assert "one of species holds them" in read(file).report.notes[0]
    np.testing.assert_array_equal(read(file, label_column="species").labels.codes, LABELS)


def test_torch_files_hold_tensors_and_nothing_is_unpickled(tmp_path):
    halved = torch.tensor(ROWS).bfloat16()
    torch.save((halved, ["ash", "elm"] * 30), tmp_path / "pair.pt")
    save_file({"x": halved}, tmp_path / "a.safetensors")
    for name in ("pair.pt", "a.safetensors"):
        np.testing.assert_array_equal(rows_of(read(tmp_path / name)), halved.float())
    assert read(tmp_path / "pair.pt").labels.names == ("ash", "elm")
    torch.save({"embedding": halved, "note": Path("x")}, tmp_path / "objects.pt")
    with pytest.raises(InputError, match="does not unpickle"):
        read(tmp_path / "objects.pt")


def zarr_group(path, labels, **layout):
    group = zarr.open_group(path, mode="w")
    group.create_array("label", data=labels, chunks=(10,))
    return group.create_array("embedding", shape=ROWS.shape, dtype="float32", chunks=(10, 4), **layout)


def test_a_missing_chunk_of_labels(tmp_path):
    zarr_group(tmp_path / "a.zarr", LABELS)[:] = ROWS
    (tmp_path / "a.zarr/label/c/2").unlink()
    with pytest.raises(InputError, match="no values of 'label' for rows 20 to 29"):
        read(tmp_path / "a.zarr")
    zarr_group(tmp_path / "sorted.zarr", np.sort(LABELS))[:] = ROWS  # zarr stores no chunk that is all 0
    file = read(tmp_path / "sorted.zarr")
    assert list(file.labels.codes) == sorted(LABELS) and "rows 0 to 9" in file.report.notes[0]


def test_rows_that_were_never_written(tmp_path):
    zarr_group(tmp_path / "a.zarr", LABELS, shards=(60, 4))[:40] = ROWS[:40]
    with pytest.raises(InputError, match=r"20 rows .* from row 40.* never written"):
        read(tmp_path / "a.zarr")
    np.save(tmp_path / "a.npy", np.vstack([ROWS, np.zeros((5, 4))]))
    assert "5 rows" in read(tmp_path / "a.npy", labelled=False).report.notes[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_is_read_or_refused_with_a_message(tmp_path, kind):
    whole = save(tmp_path / f"whole.{kind}", embedding=ROWS, label=LABELS)
    dice, refusals = np.random.default_rng(0), 0
    for trial in range(24):
        copy = Path((shutil.copytree if whole.is_dir() else shutil.copy)(whole, tmp_path / f"{trial}.{kind}"))
        file = dice.choice(sorted(item for item in copy.rglob("*") if item.is_file()) or [copy])
        data = np.frombuffer(file.read_bytes(), np.uint8).copy()
        data[dice.integers(0, len(data), 4)] = dice.integers(0, 256, 4)
        file.write_bytes(data[: len(data) if trial % 4 else dice.integers(len(data))].tobytes())
        try:
            read(copy)
        except InputError:
            refusals += 1
    assert refusals
