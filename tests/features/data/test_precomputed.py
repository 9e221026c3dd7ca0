import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from farfield.errors import InputError
from farfield.flows.graph import plan_study
from farfield.flows.scheduler import JobGroup
from farfield.steps.core.base import RunContext
from farfield.study import load_study
from farfield.study.inputs import scan_inputs

ROWS, LABELS = np.random.default_rng(0).normal(size=(2500, 8)).astype(np.float32), np.arange(2500) % 3


def with_val(study, val):
    model = study.fields["models"][0]
    model["embeddings"]["val"] = val
    return study.edit(models=[model])


def imported(study):
    inputs = scan_inputs(load_study(study.file))
    inputs.store.initialise()
    (job,) = (job for job in plan_study(inputs).todo if job.slot[:3] == ("import", "m0", "val"))
    JobGroup([job]).run(RunContext(inputs.store))
    return inputs.store.open(job.key).array("embedding"), inputs.embeddings["m0"]["val"].file.labels


@pytest.mark.parametrize("kind", ["npz", "compressed", "fortran", "npy", "parquet", "zarr"])
def test_each_format_keeps_rows_and_labels_in_order(arrays, kind):
    val = f"v.{kind if kind in ('npy', 'parquet', 'zarr') else 'npz'}"
    file = arrays.folder / val
    if kind == "npy":
        np.save(file, ROWS.astype(">f8"))
        np.save(arrays.folder / "y.npy", LABELS.astype(float))
        val = {"path": val, "labels": "y.npy"}
    elif kind == "parquet":
        pq.write_table(pa.table({"embedding": list(ROWS), "label": LABELS}), file, row_group_size=700)
    elif kind == "zarr":
        zarr.save_group(file, embedding=ROWS, label=LABELS)
    else:
        save = np.savez if kind == "npz" else np.savez_compressed
        save(
            file,
            embedding=np.asfortranarray(ROWS) if kind == "fortran" else ROWS,
            label=LABELS,
            other=np.array([{}]),
        )
    rows, labels = imported(with_val(arrays, val))
    np.testing.assert_array_equal(rows[:], ROWS)
    assert list(labels.per_row()) == list(map(str, LABELS))


def test_a_large_file_is_streamed(arrays):
    np.savez_compressed(arrays.folder / "v.npz", embedding=np.ones((20_000, 1024), np.float32))
    np.savez(arrays.folder / "t.npz", embedding=np.full((3, 1024), 2.0))
    arrays.edit(models=[{"name": "m0", "embeddings": {"train": "t.npz", "val": "v.npz"}}])
    tracemalloc.start()
    rows, _ = imported(arrays)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(rows) == 20_000 and peak < 0.7 * 20_000 * 1024 * 4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"embedding": ROWS[:, :7]}, "val: .* has width 7 from row 0, but in train it has width 8"),
        ({"embedding": ROWS[:0]}, "val of m0 is empty"),
        ({"logits": ROWS}, "no array of embeddings.* It has: logits"),
        ({"a": ROWS, "b": ROWS}, "could be the embeddings: a, b. Choose one with `array:`"),
        ({"embedding": ROWS[0]}, "must have the shape"),
        ({"embedding": ROWS, "label": LABELS[:9]}, "2,500 embeddings, but 9 labels"),
        ({"embedding": ROWS, "labels": LABELS, "y": LABELS}, "any could be the labels"),
        ({"embedding": ROWS, "label": LABELS + 1}, "train lacks: '3'"),
        ({"embedding": ROWS, "label": LABELS / 2}, "in row 1 is 0.5"),
        ({"embedding": ROWS, "label": LABELS.astype(object)}, "does not unpickle"),
    ],
)
def test_bad_files_are_refused_before_any_work(arrays, fields, message):
    np.savez(arrays.folder / "v.npz", **fields)
    with pytest.raises(InputError, match=message):
        with_val(arrays, "v.npz").run()
    assert not (arrays.folder / "store").exists()
