"""What a study says of its inputs, and where that reaches."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.special import expit, softmax

import farfield
from farfield.errors import InputError
from farfield.features.data import fingerprints
from farfield.query.pictures import listing_at_hand
from farfield.study import load_study
from support import cli, write_images


def test_what_was_understood_reaches_init_plan_and_the_results(images):
    (images.folder / "data/train/yak").mkdir()
    status, out, err = cli("init", images.folder / "data/train", "-o", images.folder / "new.yaml")
    described = (
        "train: 24 images in 3 classes (cat, dog, owl)\n"
        "  format: folder; labels: each image's top folder\n"
        "  left out: 1 folder, with no images, and so no class: yak\n"
    )
    assert not status and described in out and "yak" in err
    assert described in cli("plan", images.file)[1]
    steps = json.loads(cli("plan", images.file, "--json")[1])
    full = json.loads(cli("plan", images.file, "--json", "--full")[1])
    assert full["steps"] == steps and full["datasets"][0]["samples"] == 24

    record = images.run()
    assert record["datasets"] == full["datasets"] and "yak" in record["notes"][0]
    (images.folder / "data").rename(images.folder / "gone")
    assert "yak" in images.results().inputs()["left_out"][0]
    assert "yak" in cli("results", images.file)[1]


def test_plan_says_when_a_set_is_read_otherwise(images):
    images.run()
    images.edit(ood={"odd": {"path": "data/odd", "labelled": False}})
    assert images.causes() == {"6 files relabelled in odd, which is now read as folder with no labels"}


def test_doubts_about_the_labels_of_an_ood_set_stop_nothing(images):
    (images.folder / "data/odd/fern").rename(images.folder / "data/odd/Moss")
    assert not images.scan().notes


def test_a_pixel_range_is_keyed_and_exported(images):
    for file in images.folder.glob("data/*/*/*.png"):
        Image.fromarray(np.asarray(Image.open(file).convert("L"), np.uint16) * 16).save(file)
    with pytest.raises(InputError, match=r"pixel_range: \[0, 4095\]"):
        images.run()
    images.edit(pixel_range=[0, 65535]).run()
    record = images.edit(pixel_range=[0, 4095]).run()
    assert record["images_embedded"] == 42
    assert [note.partition(",")[0] for note in record["notes"]] == ["train has 1 stray row"]
    results = images.results()
    detector = farfield.export(results, images.folder / "detector", detector="md", beta=0, accept=0.5)
    scores = [verdict.score for verdict in detector.score(sorted(images.folder.glob("data/val/*/*.png")))]
    np.testing.assert_allclose(scores, results.scores("tiny", "val", "md").sel(beta=0), rtol=1e-3)


def test_pages_find_the_images_of_a_set_with_label_options(images):
    images.edit(train={"path": "data/train", "labels_from": "top_folder"}).run()
    assert len(listing_at_hand(images.results(), "train")) == len(images.scan().images["train"].listing)


def with_sets(study, **sets):
    model = study.fields["models"][0]
    return study.edit(models=[model | {"embeddings": model["embeddings"] | sets}])


def test_a_bare_train_array_beside_a_labelled_val(arrays):
    np.save(arrays.folder / "train.npy", np.load(arrays.folder / "m0-train.npz")["embedding"])
    assert "val has 3 classes" in with_sets(arrays, train="train.npy").scan().faults["m0"]
    (note,) = with_sets(arrays, train={"path": "train.npy", "labelled": False}).scan().notes
    assert note.startswith("Minor: m0: train has no classes")


@pytest.mark.parametrize("kind", ["probabilities", "log-probabilities"])
def test_the_output_of_a_softmax_is_refused_as_logits(arrays, kind):
    val = dict(np.load(file := arrays.folder / "m0-val.npz"))
    shares = val["embedding"] / val["embedding"].sum(1, keepdims=True)
    np.savez(file, **val, logits=(shares if kind == "probabilities" else np.log(shares)).astype(np.float16))
    assert f"holds {kind}" in arrays.scan().faults["m0"]


def test_copies_of_train_rows_leave_val(arrays):
    arrays.run()
    clean = arrays.results().metrics()
    train, val = (dict(np.load(arrays.folder / f"m0-{name}.npz")) for name in ("train", "val"))
    leaky = {key: np.insert(val[key], [0, 7, 60], train[key][:3], axis=0) for key in val}
    np.savez(arrays.folder / "m0-val.npz", **leaky)
    arrays.run()
    assert arrays.results().metrics().equals(clean)
    left_out = arrays.results().inputs().set_index("dataset")["left_out"]
    assert "3 rows, also in train: row 0, row 8, row 62" in left_out["val"]
    assert "Every row of val is also in train" in with_sets(arrays, val="m0-train.npz").scan().faults["m0"]


def test_discrete_rows_that_match_by_chance_stay(arrays):
    rows = np.random.default_rng(0).random((2500, 12)) < 0.15
    for name, part in zip("ab", np.split(rows.astype(float), [2000]), strict=True):
        np.save(arrays.folder / f"{name}.npy", part)
    inputs = with_sets(arrays, train="a.npy", val="b.npy", ood={}).scan()
    assert inputs.embeddings["m0"]["val"].file.rows == 500 and "by chance" in " ".join(inputs.notes)


@pytest.mark.parametrize("squash", [expit, lambda logits: 100 * softmax(logits, axis=1)])
def test_sigmoids_and_percentages_are_no_logits(arrays, squash):
    val = dict(np.load(arrays.folder / "m0-val.npz"))
    np.savez(
        arrays.folder / "m0-val.npz", **val, logits=squash(np.random.default_rng(0).normal(0, 3, (60, 3)))
    )
    assert "holds probabilities" in arrays.scan().faults["m0"]


def test_sparse_rows_are_not_taken_for_copies(arrays):
    for name, rows in zip(("a", "b", "c"), np.split(np.eye(300), 3), strict=True):
        np.save(arrays.folder / f"{name}.npy", rows)
    inputs = with_sets(arrays, train="a.npy", val="b.npy", ood={"odd": "c.npy"}).scan()
    assert inputs.embeddings["m0"]["val"].file.rows == 100


def test_copies_of_images_leave_the_sets_that_measure(images):
    data = images.folder / "data"
    write_images(data / "val", 1)  # as in train
    for seed in (1, 5000, 7000):  # as in train, as in val, and new
        write_images(data / "cal", 1, seed)
    shifted = {"moved": "data/cal", "fog": {"corrupt": ["fog"], "severities": [1]}}
    inputs = images.edit(calibration="data/cal", shifted=shifted).scan()
    sizes = {name: len(item.listing) for name, item in inputs.images.items()}
    assert sizes == {"train": 24, "val": 12, "calibration": 3, "odd": 6, "moved": 6, "fog/fog/1": 12}
    assert inputs.readings[1].left_out == [
        "3 images, also in train: cat/0000.png, dog/0000.png, owl/0000.png"
    ]


def test_copies_of_a_tested_set_leave_the_tuning_set(images):
    write_images(images.folder / "data/tuned", 1, 9000, ["weed"])
    shutil.copytree(images.folder / "data/odd/fern", images.folder / "data/tuned/fern")
    inputs = images.edit(ood={"tuned": {"path": "data/tuned", "role": "tune"}, "odd": "data/odd"}).scan()
    assert [len(inputs.images[name].listing) for name in ("tuned", "odd")] == [1, 6]


@pytest.mark.parametrize(("name", "folder"), [("train", "train/cat"), ("odd", "odd/fern")])
def test_masks_are_not_measured_as_samples(images, name, folder):
    image = next((images.folder / "data" / folder).iterdir())
    Image.new("L", (8, 8)).save(image.with_stem(f"{image.stem}_mask"))
    with pytest.raises(InputError, match=rf"{name}: What looks like masks.*labels_from: top_folder"):
        images.scan()


def test_a_train_set_whose_labels_may_lie_unread_beside_it_is_refused(images):
    (images.folder / "data/train/cat/labels.csv").write_text("path,label\n0000.png,cat\n")
    with pytest.raises(InputError, match=r"labels\.csv may hold labels"):
        images.edit(train="data/train/cat", val="data/val/cat").scan()
    assert images.edit(train={"path": "data/train/cat", "labelled": False}).scan().images


def test_precomputed_rows_that_two_sets_share(arrays):
    assert not arrays.scan().notes
    val = np.load(arrays.folder / "m0-val.npz")["embedding"]
    np.save(arrays.folder / "odd.npy", np.vstack([val[:4, ::-1], val[7:9]]).astype(np.float64))
    (note,) = with_sets(arrays, ood={"odd": "odd.npy"}).scan().notes
    assert note.startswith("Serious: m0: ")
    assert "odd and val share 2 identical rows" in note and "row 4 = row 7, row 5 = row 8" in note
    assert len(arrays.scan().embeddings["m0"]["odd"].hashes) == 6 and "both ID and OOD" in note


def test_embeddings_in_parts_are_imported(arrays):
    whole = np.load(arrays.folder / "m0-train.npz")
    for number, rows in enumerate(np.split(np.arange(90), [50])):
        np.savez(
            arrays.folder / f"part{number}.npz", features=whole["embedding"][rows], y=whole["label"][rows]
        )
    with_sets(arrays, train="part*.npz").run()
    np.testing.assert_array_equal(arrays.results().features("m0", "train").embedding, whole["embedding"])


def test_reread_finds_a_change_that_left_no_trace(arrays, monkeypatch):
    file = arrays.folder / "odd.npy"
    np.save(file, np.random.default_rng(0).normal(size=(9, 8)))
    # Whether a write through a mapping changes the file's times depends on the file system.
    monkeypatch.setattr(fingerprints, "_stamp", lambda name: (1, 1, 1, 1, len(name)))
    with_sets(arrays, ood={"odd": "odd.npy"}).run()
    np.load(file, mmap_mode="r+")[0] += 1
    assert "Nothing to do" in cli("plan", arrays.file)[1]
    assert "the file of odd changed" in cli("plan", arrays.file, "--reread")[1]


def test_a_write_through_an_open_memory_map_is_noticed(arrays):
    np.save(arrays.folder / "odd.npy", np.random.default_rng(0).normal(size=(9, 8)))
    rows = np.load(arrays.folder / "odd.npy", mmap_mode="r+")
    rows += 0  # its pages are now dirty, so that another write changes no time
    with_sets(arrays, ood={"odd": "odd.npy"}).run()
    assert "Nothing to do" in cli("plan", arrays.file)[1]
    rows[4] += 1
    assert "the file of odd changed" in cli("plan", arrays.file)[1]


def test_options_on_a_held_out_set_are_applied(images):
    sets = images.edit(val={"hold_out": 0.5, "exclude": "cat/*", "on_error": "skip"}).scan().images
    assert sets["val"].labels.names == ("dog", "owl") and len(sets["val"].listing) == 8
    assert sets["val"].skips_undecodable and not sets["train"].skips_undecodable
    assert len(sets["train"].listing) == 12


@pytest.mark.parametrize(
    ("fields", "option"),
    [
        ({"val": {"hold_out": 0.5, "where": {"no": "such"}}}, "where"),
        ({"val": {"hold_out": 0.5, "exif_rotation": False}}, "exif_rotation"),
        ({"val": {"hold_out": 0.5, "labelled": False}}, "labelled"),
        ({"shifted": {"fog": {"corrupt": ["fog"], "pixel_range": [0, 9]}}}, "pixel_range"),
        ({"shifted": {"same": {"path": "data/val", "severities": [2]}}}, "severities"),
    ],
)
def test_options_that_cannot_apply_to_a_set_are_refused(images, fields, option):
    with pytest.raises(InputError, match=f"`{option}:` has no meaning"):
        images.edit(**fields).scan()


def test_a_group_on_precomputed_id_rows_is_refused(arrays):
    errors = with_sets(arrays, val={"path": "m0-val.npz", "group": "near"}).scan().faults
    assert "`group:` has no meaning" in errors["m0"]


def test_groups_that_differ_in_case_are_one(arrays):
    ood = {"a": {"path": "m0-near.npz", "group": "far"}, "b": {"path": "m0-far.npz", "group": "Far"}}
    with_sets(arrays, ood=ood).run()
    assert set(arrays.results().leaderboard()["group"]) == {"far"}
    arrays.edit(models=[*arrays.fields["models"], "resnet18"], train="a", val="b")
    study = load_study(arrays.edit(ood={"c": {"path": "images", "group": "FAR"}}).file)
    assert {entry.group for entry in (study.ood | study.models[0].embeddings.ood).values()} == {"FAR"}
