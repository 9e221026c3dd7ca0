"""Chunks that are read and written without zarr are zarr's own."""

import numpy as np
import pytest
from zarr.storage import MemoryStore

from farfield.storage.zarrs import Layout, StoredArray, encode_chunk, encode_group

VALUES = np.random.default_rng(0).normal(size=(23, 4)).astype(np.float32)


def by_zarr(values, chunk_rows):
    files, layout = {}, Layout(("a", "b"), values.shape, values.dtype.name, chunk_rows)
    layout.create(MemoryStore(files), "x")[...] = values
    return layout, {name: buffer.to_bytes() for name, buffer in files.items()}


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "bool"])
def test_a_chunk_has_the_bytes_that_zarr_writes(dtype):
    values = np.asfortranarray(np.abs(VALUES).round(1).astype(dtype))
    layout, files = by_zarr(values, 5)
    for block in range(layout.blocks):
        chunk = encode_chunk(layout, block, values[layout.rows_of(block)])
        assert chunk == files[f"x/{layout.chunk_name(block)}"]


@pytest.mark.parametrize(
    "selection", np.s_[:, 3:4, 4:17, -6:, 9:2, 20:99, ::-3, 7, -1, (2, 3), np.s_[3:12, 1:3], np.s_[::2, 0]]
)
def test_indexing_is_numpys(selection):
    array = StoredArray(by_zarr(VALUES, 5)[1].__getitem__, "x")
    np.testing.assert_array_equal(array[selection], VALUES[selection], strict=True)
    view, kept = array.without(np.array([0, 6, 7])), np.delete(VALUES, [0, 6, 7], 0)
    np.testing.assert_array_equal(view[selection], kept[selection], strict=True)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_an_empty_array_keeps_its_shape(shape):
    files = encode_group({"x": (("a", "b"), np.empty(shape))})
    assert StoredArray(files.__getitem__, "x")[:].shape == shape


def test_a_pass_over_a_view_reads_each_chunk_once():
    files, asked = by_zarr(VALUES, 5)[1], []
    view = StoredArray(lambda name: asked.append(name) or files[name], "x").without(np.array([1]))
    for block in range(view.layout.blocks):
        view[view.layout.rows_of(block)]
    assert sorted(asked) == sorted(name for name in files if name.startswith("x/"))
