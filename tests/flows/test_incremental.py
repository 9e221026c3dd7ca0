"""Which steps run after each kind of change, and why the plan says that they will."""

import os
import shutil

import numpy as np
import pytest

from farfield.errors import InputError, NotComputedError
from farfield.features.networks import from_timm
from farfield.steps.embedding.worker import release_networks
from farfield.steps.metrics import Metrics
from farfield.storage.catalog import list_runs
from farfield.study import load_study
from farfield.study.inputs import scan_inputs
from support import (
    TINY,
    Study,
    complete,
    draw,
    image_study,
    python,
    save_checkpoint,
    steps,
    write_embeddings,
    write_images,
)

FITTING = {"moments", "fit"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    study = image_study(tmp_path_factory.mktemp("finished"))
    save_checkpoint(study.folder / "best.pt")
    study.edit(models=[{"name": "tiny", "timm": "test_resnet", "checkpoint": "best.pt", "input_size": 32}])
    assert study.run()["images_embedded"] == 24 + 12 + 6
    return study


@pytest.fixture
def study(finished, tmp_path):
    """A copy, so every test here also moves the data and the store."""
    return Study(shutil.copytree(finished.folder, tmp_path / "moved") / "study.yaml")


def with_model(study, **changes):
    return study.edit(models=[study.fields["models"][0] | changes])


def test_moving_touching_and_commenting_compute_and_publish_nothing(study):
    for file in (*study.folder.glob("data/*/*/*"), study.folder / "best.pt"):
        os.utime(file, (1, 1))
    study.file.write_text(f"# a remark\n{study.file.read_text()}")
    assert not study.plan()
    assert study.run()["computed"] == []
    assert len(list_runs(study.store)) == 1


def test_nothing_to_do_imports_neither_torch_nor_prefect(study):
    code = """import sys, farfield
print(farfield.run(sys.argv[1]), farfield.open_store(sys.argv[1]).scores('tiny', 'val').shape)
assert not {'torch', 'prefect', 'distributed', 'sklearn'} & set(sys.modules)"""
    assert "'images_embedded': 0, 'computed': []" in python(code, study.file)


def test_renaming_computes_nothing_but_publishes(study):
    with_model(study, name="010").edit(ood={"no": {"path": "data/odd", "group": "far"}})
    assert study.run()["computed"] == []
    assert set(study.results().beta_predictions()[["model", "dataset", "group"]].itertuples(index=False)) == {
        ("010", "no", "far")
    }


def test_a_new_model_computes_its_own_and_the_cross_model_steps(study):
    study.edit(models=[*study.fields["models"], TINY | {"name": "new"}])
    assert [(line.step, line.why) for line in study.plan()] == [
        ("resolve", "new model"),
        ("embed and all later steps", "after resolve (new model)"),
    ]
    record = study.run()
    assert steps(record, model="tiny") == set()
    assert steps(record, model=None) == {"selection", "recommend"}
    assert steps(record, model="new") >= {"embed", "fit", "score", "metrics", "geometry"}


def test_reordering_models_computes_nothing(compared, tmp_path):
    study = Study(shutil.copytree(compared.folder, tmp_path / "copy") / "study.yaml")
    assert study.edit(models=study.fields["models"][::-1]).run()["computed"] == []
    record = study.edit(
        models=[*study.fields["models"], write_embeddings(study.folder, "new", 7, logits=True)]
    ).run()
    assert {item["model"] for item in record["computed"]} == {"new", None}
    assert steps(record, model=None) == {"selection", "recommend", "correlation"}


def test_a_new_ood_set_refits_nothing(study):
    write_images(study.folder / "data/more", 2, 7000)
    study.edit(ood=study.fields["ood"] | {"more": "data/more"})
    assert study.causes() == {"new OOD set more"}
    record = study.run()
    assert record["images_embedded"] == 6
    assert {item["dataset"] for item in record["computed"]} == {"more", None}


def test_a_new_beta_embeds_nothing_and_rescores_no_old_beta(study):
    study.edit(betas=[0.3000001])
    assert study.causes() == {"new beta"}
    assert {line.parts for line in study.plan() if line.step in ("moments", "fit", "score")} == {("0.3",)}
    assert steps(study.run()) == {"fit", "score", "metrics", "bootstrap", "id_only", "selection", "recommend"}


def test_a_changed_image_is_noticed_even_with_its_size_and_time_restored(study):
    file = study.folder / "data/val/cat/swap.bmp"
    draw(1, 1).save(file)
    study.run()
    before = file.stat()
    draw(2, 1).save(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    assert study.causes() == {"1 file changed in val"}
    record = study.run()
    assert record["images_embedded"] == 1 and not steps(record) & FITTING


def test_growth_embeds_the_new_images_alone(study):
    old = study.results().features("tiny", "train").load()
    write_images(study.folder / "data/train", 10, 100, ["dog"])
    assert study.causes() == {"10 files added in train"}
    assert study.run()["images_embedded"] == 10
    new = study.results().features("tiny", "train").load()
    np.testing.assert_array_equal(new.embedding[np.isin(new.path, old.path)], old.embedding)


def test_removing_renaming_reordering_and_relabelling_embed_nothing(study):
    old = study.results().features("tiny", "train").load()
    train = study.folder / "data/train"
    (train / "cat/0000.png").unlink()
    (train / "cat/0001.png").rename(train / "cat/zzz.png")
    (train / "dog/0002.png").rename(train / "owl/was-dog.png")
    record = study.run()
    assert record["images_embedded"] == 0 and steps(record) >= FITTING
    new = study.results().features("tiny", "train").load()
    np.testing.assert_array_equal(
        new.embedding[new.path == "owl/was-dog.png"], old.embedding[old.path == "dog/0002.png"]
    )


def test_a_changed_checkpoint_is_noticed_but_the_same_weights_saved_again_are_not_embedded(study):
    import torch

    torch.save({"model": torch.load(study.folder / "best.pt")}, study.folder / "best.pt")
    assert "the checkpoint changed" in study.causes()
    assert steps(study.run()) == {"resolve"}
    save_checkpoint(study.folder / "best.pt", seed=1)
    assert study.run()["images_embedded"] == 42


@pytest.mark.parametrize(
    "change", [{"input_size": 40}, {"crop_pct": 0.5}, {"mean": [0, 0, 0]}, {"precision": "bfloat16"}]
)
def test_changed_preprocessing_is_noticed(study, change):
    assert with_model(study, **change).run()["images_embedded"] == 42


def test_a_hub_model_stays_pinned_until_its_revision_changes(study, monkeypatch):
    """The hub is stood in for by seeds: each commit has its own weights."""
    head, real = {"main": "1"}, from_timm.timm.create_model

    def create_model(name, pretrained, pretrained_cfg_overlay):
        from_timm.torch.manual_seed(int(pretrained_cfg_overlay["hf_hub_id"].partition("@")[2]))
        return real(name)

    monkeypatch.setattr(from_timm, "pin_commit", lambda repository, revision, files: revision or head["main"])
    monkeypatch.setattr(from_timm.timm, "create_model", create_model)
    study.edit(models=[{"name": "hub", "timm": "test_resnet.r160_in1k", "input_size": 32}]).run()
    head["main"] = "2"
    release_networks()
    write_images(study.folder / "data/val", 1, 900, ["cat"])
    assert study.run()["images_embedded"] == 1
    assert study.results().provenance()["models"]["hub"]["revision"] == "1"
    assert "revision changed" in with_model(study, revision="2").causes()
    assert study.run()["images_embedded"] == 43


def test_features_of_one_network_share_a_forward_pass(images):
    variants = [TINY, TINY | {"name": "max", "pool": "max"}, TINY | {"name": "early", "layer": "layer2"}]
    assert images.edit(models=variants).run()["images_embedded"] == 42
    widths = [images.results().features(model["name"], "val").sizes["feature"] for model in variants]
    assert widths == [96, 96, 48]


def test_a_new_version_of_a_step_recomputes_it(study, monkeypatch):
    monkeypatch.setattr(Metrics, "version", 2)
    assert study.causes() == {"this release computes the step differently"}
    assert steps(study.run()) == {"metrics", "selection", "recommend"}


def test_a_file_that_changes_after_indexing_is_not_stored_under_its_old_digest(study):
    file = write_images(study.folder / "data/val", 1, 800, ["cat"]) / "cat/0800.png"
    inputs = scan_inputs(load_study(study.file))
    draw(5, 5).save(file)
    (failure,) = complete(inputs)["failed"]
    assert "cat/0800.png changed after it was indexed" in failure["error"]


def test_a_checkpoint_that_changes_after_planning_is_not_recorded_under_its_old_digest(study):
    inputs = scan_inputs(load_study(with_model(study, input_size=48).file))
    save_checkpoint(study.folder / "best.pt", seed=3)
    (failure,) = complete(inputs)["failed"]
    assert "best.pt changed after" in failure["error"]


def test_one_model_at_a_time_adds_up_and_an_outdated_result_never_stands_in(arrays):
    arrays.edit(models=[write_embeddings(arrays.folder, name, seed) for seed, name in enumerate("ab")])
    assert {item["model"] for item in arrays.run(["a"])["computed"]} == {"a", None}
    assert set(arrays.results().unfinished()["model"]) == {"b"}
    arrays.run(["b"])
    assert arrays.run()["computed"] == [] and set(arrays.results().beta_targets()["model"]) == {"a", "b"}
    write_embeddings(arrays.folder, "a", 9)
    arrays.run(["b"])
    assert set(arrays.results().metrics()["model"]) == {"b"}
    with pytest.raises(NotComputedError, match="not been computed yet"):
        arrays.results().scores("a", "val")


def test_a_failing_model_leaves_the_others_published(arrays):
    arrays.edit(
        models=[write_embeddings(arrays.folder, name, seed) for seed, name in enumerate(("bad", "good"))]
    )
    fields = dict(np.load(arrays.folder / "bad-val.npz"))
    fields["embedding"][17, 2] = np.nan
    np.savez(arrays.folder / "bad-val.npz", **fields)
    (failure,) = arrays.run(may_fail=True)["failed"]
    assert (failure["step"], failure["model"], failure["dataset"]) == ("import", "bad", "val")
    assert "NaN in row 17" in failure["error"]
    assert arrays.results().recommendation().model == "good"
    with pytest.raises(NotComputedError, match="NaN in row 17"):
        arrays.results().scores("bad", "val")
    assert "failed last time" in arrays.causes()


def test_a_missing_or_empty_set_publishes_nothing(study):
    for file in study.folder.glob("data/odd/*/*"):
        file.unlink()
    with pytest.raises(InputError, match=r"odd: .* is empty"):
        study.run()
    shutil.rmtree(study.folder / "data")
    with pytest.raises(InputError, match=r"train: .* does not exist"):
        study.run()
    assert len(list_runs(study.store)) == 1 and len(study.results().metrics()) == 6
