"""`neighbours`, against a plain search, for each kind of query."""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import reference
from farfield.errors import InputError, UnknownNameError
from support import cli, image_study, write_images


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    study = image_study(tmp_path_factory.mktemp("neighbours"))
    write_images(study.folder / "data/odd", 1, 7000, ["<b>$x$"])
    study.run()
    return study


@pytest.mark.parametrize("among", ["train", "val", "far"])
@pytest.mark.parametrize("beta", [0, 1])
def test_several_queries_among_any_set(compared, among, beta):
    results = compared.results()
    rows, val = (results.features("m0", name).embedding.values for name in (among, "val"))
    distances = np.linalg.norm(reference.phi(val[[7, 3]], beta)[:, None] - reference.phi(rows, beta), axis=2)
    found = results.neighbours("m0", "val", [7, 3], among=among, k=4, beta=beta)
    assert found["query"].tolist() == [7] * 4 + [3] * 4
    assert found["sample"].tolist() == np.argsort(distances)[:, :4].ravel().tolist()
    np.testing.assert_allclose(found["distance"], np.sort(distances)[:, :4].ravel(), atol=1e-5)
    by_rows = results.neighbours("m0", embedding=val[[7, 3]], among=among, k=4, beta=beta)
    assert by_rows["sample"].equals(found["sample"]) and by_rows["query"].tolist() == [0] * 4 + [1] * 4
    assert "<img" not in found._repr_html_()


def test_samples_may_be_numbers_paths_or_a_column(study):
    results = study.results()
    paths = results.samples("tiny", "val")["path"]
    one = results.neighbours("tiny", "val", np.int64(5))
    assert list(one.columns) == ["sample", "label", "path", "distance"]
    for queries in ([paths[5], 0], paths[[5, 0]], pd.Index([5, 0]), np.array([5, 0]), range(5, -1, -5)):
        assert results.neighbours("tiny", "val", queries)["sample"][:5].tolist() == one["sample"].tolist()


def test_new_images_find_themselves(study):
    files = [study.folder / "data/val/owl/5002.png", study.folder / "data/val/cat/5000.png"]
    found = study.results().neighbours("tiny", image=[files[0], Image.open(files[1])], among="val", k=1)
    assert found["path"].tolist() == ["owl/5002.png", "cat/5000.png"] and found["distance"].max() < 1e-4
    assert found["query"].tolist() == [str(files[0]), 1] and found._repr_html_().count("<img") == 4
    assert "query" not in study.results().neighbours("tiny", image=files[0])
    listed = json.loads(cli("neighbours", study.file, *files, "--among", "val", "-k", "1", "--json")[1])
    assert [(row["query"], row["path"]) for row in listed] == list(
        zip(map(str, files), found["path"], strict=True)
    )


def test_a_notebook_shows_pictures_and_keeps_names_as_text(study, tmp_path, open_page):
    found = study.results().neighbours("tiny", "odd", [0, 1], among="odd", k=3)
    (tmp_path / "cell.html").write_text(f'<link rel="icon" href="data:,">{found._repr_html_()}')
    page = open_page(tmp_path / "cell.html")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [24] * 8
    assert page.locator("b").count() == 0 and "<b>$x$/7000.png" in page.inner_text("div")
    assert type(found.head(2)) is pd.DataFrame and pickle.loads(pickle.dumps(found)).equals(found)


def test_without_the_images_a_notebook_shows_the_table(images):
    images.run()
    shutil.rmtree(images.folder / "data")
    shown = images.results().neighbours("tiny", "val", 0)._repr_html_()
    assert "<table" in shown and "<img" not in shown


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"dataset": "val", "sample": [0, 12]}, InputError, "0 to 11, not 12"),
        ({"dataset": "val", "sample": [True, False]}, InputError, "not True"),
        ({"dataset": "val", "sample": []}, InputError, "at least one query"),
        ({"dataset": "val", "sample": ["cat/5009.png"]}, UnknownNameError, "Did you mean"),
        ({"dataset": "val", "sample": 0, "among": "vla"}, UnknownNameError, "val"),
        ({"dataset": "val"}, InputError, "Give either"),
        ({"embedding": np.ones(96), "image": "a.png"}, InputError, "Give either"),
        ({"embedding": np.ones((2, 3))}, InputError, "of width"),
        ({"image": ["nowhere.png"]}, InputError, "nowhere.png"),
    ],
)
def test_bad_queries_are_refused(study, arguments, error, words):
    with pytest.raises(error, match=words):
        study.results().neighbours("tiny", **arguments)
