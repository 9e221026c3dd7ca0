"""A program written against release 0.2.0, which uses each name, command and option in its manual.

It runs in the folder of the fixture `release-0.2.0`, under that release as under this one. Never edit it.
"""

import contextlib
import inspect
import io
import json
import pkgutil
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
import xarray
from PIL import Image

import farfield
from farfield import anchoring, detectors, evaluation, geometry, report
from farfield.errors import (
    DamagedArtifactError,
    FarfieldError,
    InputError,
    NotComputedError,
    RunFailedError,
    UnknownNameError,
)


def command(line, status=0):
    """Run `python -m farfield` in this process, and return what it prints."""
    sys.argv, printed = ["farfield", *shlex.split(line)], io.StringIO()
    with contextlib.redirect_stdout(printed):
        stopped = raised(SystemExit, runpy.run_module, "farfield", run_name="__main__")
    assert stopped.code == status, line
    return printed.getvalue()


def as_json(line, status=0):
    return json.loads(command(f"{line} --json", status))


def parses(line):
    """Check a command's options without running it. `--help` refuses unknown ones too."""
    assert "Usage" in command(f"{line} --help")


def raised(kind, function, *arguments, **options):
    try:
        function(*arguments, **options)
    except kind as error:
        return error
    raise AssertionError(f"{function} did not raise {kind}")


def has(names, found):
    assert set(names.split()) <= set(found), set(names.split()) - set(found)


def exist(files):
    assert all(Path(file).exists() for file in files.split()), files


for kind in (DamagedArtifactError, InputError, NotComputedError, RunFailedError, UnknownNameError):
    assert issubclass(kind, FarfieldError)
assert farfield.__version__ in command("--version")
command("run --no-such-option --help", status=2)

# Running

generator = np.random.default_rng(0)
y = np.arange(300) % 3
X = np.abs(generator.normal(3 * np.eye(3, 8)[y] + 1))
outliers = np.abs(generator.normal(1, 3, (50, 8)))
sets = {"train": (X[:200], y[:200]), "val": (X[200:], y[200:], X[200:, :3]), "ood": {"noise": outliers}}
study = {"name": "arrays", "store": "own", "betas": [0.5], "models": [{"name": "mine", "embeddings": sets}]}
assert farfield.plan(study, models=["mine"]).steps
compute = {"scheduler": None, "workers": 1, "device": "cpu"}
options = compute | {"sweep_device": "numpy", "compile": False, "reread": False, "verbose": False}
record = farfield.run(study, models=["mine"], engine="local", quiet=True, **options)
has("images_embedded computed failed run notes datasets", record)
has("step model dataset", record["computed"][0])
assert not record["failed"] and not farfield.plan(study).steps
assert farfield.open_store("own", study="arrays", run=record["run"]).models == ["mine"]
faulty = {"name": "nan", "embeddings": sets | {"train": (X[:200] * np.nan, y[:200])}}
failure = raised(
    RunFailedError,
    farfield.run,
    study | {"name": "nan", "models": [*study["models"], faulty]},
    engine="local",
    quiet=True,
)
has("step model dataset error", failure.record["failed"][0])

command("init data/train --val data/val --ood rocks=data/more --model resnet18.a1_in1k -o first.yaml")
command("init data/train --ood data/more")
exist("first.yaml study.yaml")
assert "resolve" in command("plan first.yaml") and isinstance(as_json("plan first.yaml --reread"), list)
has("steps datasets notes", as_json("plan nightly.yaml --full"))
command("run nightly.yaml --engine local --workers 1 --device cpu --sweep-device numpy --reread --verbose")
assert as_json("run nightly.yaml --model made --compile")["images_embedded"] == 0
command("run missing.yaml", status=2)
command("fetch nightly.yaml")
command("train options.yaml --model ram")
keys = """name store keep_runs models train val calibration ood shifted probes sensitivity betas shrinkage cut
whiten_first metric detectors linear_probe on_error exif_rotation label_space"""
has(keys, json.loads(command("schema"))["properties"])
parses("demo somewhere")
parses("run nightly.yaml --scheduler tcp://scheduler:8786")
parses(
    "serve nightly.yaml --cron '0 2 * * *' --timezone Europe/Paris --port 4200 --model made --workers 1 "
    "--scheduler tcp://scheduler:8786 --device cpu --sweep-device numpy --compile --reread --verbose"
)

# Cached features

own = json.loads(Path("expected.json").read_text())["embed"]["model"]
features = farfield.embed("data/photos/", model=own, store="store", on_error="skip", **compute)
some = features.sel(path=["oak/2.png", "ash/1.png"])
assert features.sel(digest=some.digest).label.values.tolist() == ["oak", "ash"]
assert features.sel(path="ash/1.png").embedding.values.shape == features.embedding.data.blocks[0].shape[1:]
raised(UnknownNameError, features.sel, path="ash/9.png")
assert np.array_equal(xarray.open_zarr(features.attrs["zarr"]).embedding, features.embedding)
model = f"--model {shlex.quote(json.dumps(own))}"
for name in ("photos.parquet", "photos.zarr", "photos.npy"):
    command(f"embed data/photos {model} --store store -o {name} --workers 1 --device cpu --on-error skip")
has("path label digest embedding", pd.read_parquet("photos.parquet"))
exist("photos.zarr photos.npy photos.paths.txt")
printed = as_json(f"embed '{{path: data/photos, labelled: false}}' {model}")
has("data model images width images_embedded zarr files left_out notes", printed)
command(f"embed data/photos {model} --store store --forget")
parses("embed data/photos --model hf:facebook/dinov2-small --scheduler tcp://scheduler:8786")

# Queries

results = farfield.open_store("store", study="sources")
assert isinstance(results, farfield.Results)
assert (results.study, results.metric) == ("sources", "fpr95") and "val" in results.datasets
features = results.features("own", "val")
assert features.embedding.dims == ("sample", "feature") and features.logits.shape == (12, 3)
assert features.label.values[0] == "cat" and features.path.values[0] == "cat/0.png"
assert features.isel(sample=0).embedding.shape == features.embedding.mean("sample").compute().shape
assert results.scores("own", "val").dims == ("detector", "beta", "sample")
assert results.scores("own", "val").sel(detector="rmd", beta=1).dims == ("sample",)
assert results.scores("own", "val", detector="md").dims == ("beta", "sample")
assert results.scores("own", "val", detector="vim").dims == ("sample",)
has("path label digest md fused", results.samples("own", "val", beta=1))
assert len(results.neighbours("own", "val", 0, k=2, beta=1)) == 2
assert len(results.neighbours("own", embedding=features.embedding.values[0])) == 5
has("model dataset group detector beta auroc aupr_in aupr_out fpr95 fpr95_openood", results.metrics())
has("model detector setting group auroc fpr95 fpr95_openood accuracy sets beta oracle", results.leaderboard())
has("selector gain", results.beta_predictions(protocol="new_model"))
has("sets", results.gains(protocol="new_dataset"))
has("on_edge", results.beta_targets())
has("lid_slope", results.ranking())
has("model dataset matrix metric value", results.geometry())
has("source", results.accuracy())
has("model dataset metric value", results.safety())
for name in (
    "intervals",
    "regression",
    "id_only_betas",
    "correlations",
    "safety_summary",
    "skipped",
    "inputs",
):
    assert len(getattr(results, name)()), name
for name in ("spectra", "ratios", "shifts", "separation", "ablation", "reliability", "sensitivity"):
    assert len(getattr(results, name)(model="own")), name
assert len(results.shifts("own", relative_to="made")) and results.unfinished().empty
assert results.run in set(results.runs()["run"]) and results.provenance()["models"]["own"]["weights"]
advised = results.recommendation()
assert advised.model in results.models and advised.detector and advised.basis
assert advised.interval[0] <= advised.fpr <= advised.interval[1] and advised.beta in (None, 0, 1)
assert results.beta_regressor(detector="md").predict(geometry.describe(X, y)) in (0, 1)
trained = farfield.open_store("options.yaml")
assert len(trained.learning_curves(model="ram")) == 1 and trained.tuning()["chosen"].any()
assert len(trained.leaderboard(full_spectrum=True))
nightly = farfield.open_store("nightly.yaml")
earlier = nightly.runs().query("thinned")["run"].iloc[0]
thinned = farfield.open_store("nightly.yaml", run=earlier)
assert len(nightly.compare(earlier).inputs) and nightly.compare(thinned).metrics.ndim == 2
raised(NotComputedError, thinned.samples, "made", "rolling")

tables = """summary by_dataset samples metrics leaderboard tuning intervals beta_targets beta_predictions
gains regression id_only_betas ranking geometry spectra ratios shifts separation ablation correlations
accuracy safety safety_summary reliability sensitivity learning_curves inputs skipped unfinished runs"""
for name in tables.split():
    command(f"results nightly.yaml --table {name}")
for name in ("text", "csv", "markdown", "latex", "json"):
    assert "made" in command(f"results nightly.yaml --table by_dataset --dataset rolling --format {name}")
command(f"results store --study nightly --run {earlier} --table metrics -o metrics.csv")
command("results options.yaml --table leaderboard --full-spectrum -o leaderboard.tex")
command("results nightly.yaml --table samples --dataset val -o samples.csv")
assert command(f"results nightly.yaml --against {earlier}")
assert "cat/" in command("neighbours nightly.yaml data/val/cat/0.png")
exist("metrics.csv leaderboard.tex samples.csv")

# Figures

for name in ("roc_curves", "fpr_by_class", "best_betas", "predicted_against_best", "accuracy_against_fpr"):
    assert getattr(report, name)(results).axes
for name in ("fpr_against_beta", "lid_slope", "correlation_map", "spectra", "ratios", "shifts"):
    assert getattr(report, name)(results).axes
for name in ("separation", "ablation", "reliability", "sensitivity"):
    assert getattr(report, name)(results).axes
assert report.accuracy_by_severity(trained).axes and report.learning_curves(trained).axes
report.score_histograms(results, "own", "md", beta=1).savefig("scores.svg")
alone = study | {"name": "alone", "betas": []}
alone["models"] = [{"name": "mine", "embeddings": {name: sets[name][:2] for name in ("train", "val")}}]
run = farfield.run(alone, engine="local", quiet=True)["run"]
report.write_report(farfield.open_store(alone), "page.html")
command(f"report own --study alone --run {run} -o report.html --figures figures")
exist("scores.svg page.html report.html")
assert {file.suffix for file in Path("figures").iterdir()} >= {".svg", ".pdf"}

# Arrays

detector = detectors.Mahalanobis(variant="rmd", beta=0.5).fit(X[:200], y[:200])
id_scores, ood_scores = detector.score_samples(X[200:]), detector.score_samples(outliers)
assert detectors.Mahalanobis("md").fit(X, y).score_samples(X).max() <= 0
assert 0.5 < evaluation.ood_metrics(id_scores, ood_scores)["auroc"] <= 1
assert len(evaluation.bootstrap_intervals(id_scores, ood_scores)["fpr95"]) == 2
assert evaluation.Threshold.calibrate(id_scores, accept=0.95).value == np.sort(id_scores)[4]
assert evaluation.smooth_ece([0.9] * 10, [1] * 9 + [0]) < 0.01
assert len(evaluation.reliability_curve([0.9] * 10, [1] * 9 + [0])) == 65
assert evaluation.DriftTest(calibration=400, rank=20).alarm(flagged=24, images=100)
head = evaluation.linear_probe(X[:200], y[:200])
for name in ("MaxSoftmax", "MaxLogit", "Energy", "GEN", "ViM", "NNGuide", "SCALE"):
    assert getattr(detectors, name)(head).fit(X).score_samples(outliers).shape == (50,)
for name in ("ReAct", "ASH", "FDBD", "NCI", "NECO", "SHE"):
    assert getattr(detectors, name)(head).fit(X, y).score_samples(outliers).shape == (50,)
assert detectors.KNN(k=3).fit(X).score_samples(outliers).shape == (50,)
for val in ({}, {"X_val": X[200:], "inner_val": X[200:, :4]}):
    fused = detectors.Fused().fit(X[:200], y[:200], inner=X[:200, :4], **val)
    assert fused.score_samples(outliers, inner=outliers[:, :4]).shape == (50,)
moments = geometry.Moments.of(X, y)
assert detectors.Directions(moments).analyse(outliers).terms.shape == (3, 8)
assert len(detectors.beta_targets(results.metrics())) and len(detectors.choose_betas(results.metrics()))
assert detectors.id_only_beta(results.scores("own", "val").values, [0, 1])["md"] == 1
assert isinstance(results.beta_regressor(), detectors.BetaRegressor)
eigenvalues = geometry.spectra(moments)["Sw"]
assert geometry.spectrum_metrics(eigenvalues)["slope"] < 0 < geometry.dimension_metrics(X)["lid_10"]
assert not geometry.spectral_shift(eigenvalues, eigenvalues).any()
assert geometry.nearest_neighbours(X[:1], geometry.radial_map(X, 0), 1)[1].item() == 0

network = anchoring.Anchored(timm.create_model("test_resnet", num_classes=4), alpha=0.2)
images = torch.randn(4, 3, 32, 32)
assert network(images).shape == network(images, anchoring.draw_anchors(images)).shape == (4, 4)
network.set_anchors(images[:2])
prediction = network.predict(images)
assert isinstance(prediction, anchoring.Prediction) and prediction.uncertainty.shape == (4,)
assert len(prediction.logits) == len(prediction.embedding) == 4
assert len(anchoring.sensitivity(lambda batch: batch.mean((2, 3)), images, torch.zeros(4).long())) == 200

# Exports

farfield.export(farfield.open_store(study), "from-arrays", detector="md", beta=1, accept=0.95)
deployed = farfield.load_detector("from-arrays")
assert len(deployed.score_embeddings(outliers, logits=None, inner=None)) == 50
assert deployed.module(backbone=False)(torch.from_numpy(outliers)).shape == (50,)
command(f"export own --study arrays --run {record['run']} -o chosen")
command("export sources.yaml -o detector --model own --detector fused --accept 0.9 --weights")
command("export sources.yaml -o strict --model own --detector md --beta 1 --accept 0.8 --confidence 0.9")
parses("export sources.yaml -o detector --onnx")
exist("chosen/detector.json detector/arrays.safetensors detector/weights.safetensors")

deployed, file = farfield.load_detector("detector"), Path("data/val/cat/0.png")
assert isinstance(deployed, farfield.Detector) and "fused" in deployed.describe()
assert (len(deployed.threshold.scores), deployed.threshold.rank) == (24, 2)
verdict, *same = deployed.score(
    [file, str(file), file.read_bytes(), Image.open(file), np.asarray(Image.open(file))]
)
assert str(verdict.path).endswith("0.png") and verdict.nearest_class in ("cat", "dog", "owl")
assert verdict.is_ood in (True, False) and 0 < verdict.p_value <= 1
assert np.allclose([other.score for other in same], verdict.score, rtol=1e-3, atol=1e-3)
raised(InputError, deployed.score, [b"not an image"])
module = deployed.module(backbone=True)
assert module(deployed.transform(file)[None]).shape == (1,) and module.threshold.ndim == 0

columns = "path score p_value is_ood nearest_class"
assert "OOD" in command("score detector incoming/2026-03-04/")
has(columns, as_json(f"score strict {file}")[0])
command(f"score strict {file} --checkpoint best.pt")
for name in ("verdicts.parquet", "verdicts.csv", "verdicts.jsonl"):
    assert as_json(f"score detector data/more data/odd -o {name} --on-error skip")
has(f"{columns} error", pd.read_parquet("verdicts.parquet"))
assert len(as_json("score detector '{path: labelled/list.txt, root: labelled/folder}'")) == 6
command("score detector data/cal --against strict --other-checkpoint best.pt -o changes.csv")
has("other_score other_p_value", pd.read_csv("changes.csv"))

# Monitoring

options = compute | {
    "level": 0.01,
    "min_share": 0.1,
    "study": "sources.yaml",
    "name": None,
    "checkpoint": None,
}
result = farfield.monitor("detector", "incoming", store="store", page="watch.html", **options)
assert "2026-03-04" in result.alarms[-1].describe() and len(result.table()) == 3
has(columns, result.verdicts("2026-03-02"))
watch = "monitor detector incoming --store store --name gate"
command(f"{watch} -o monitor.html --study sources.yaml --level 0.01 --min-share 0.1 --workers 1", status=3)
printed = as_json(f"{watch} --device cpu --checkpoint best.pt")
has("images_embedded batches failed notes", printed)
fields = """batch images flagged p_value ood_share_at_least alarm alarm_from too_small new tested_at classes
unreadable notes"""
has(fields, printed["batches"][0])
exist("watch.html monitor.html")
command(f"{watch} --forget")
parses(f"{watch} --cron '0 * * * *' --timezone Europe/Paris --port 4200 --scheduler tcp://scheduler:8786")

# Deployments, which name their flows and parameters

where = "scheduler workers device verbose"
flows = {
    "refresh": f"study models sweep_device compile reread {where}",
    "verify": "study",
    "monitor": f"detector folder store page level min_share study name checkpoint {where}",
}
for name, parameters in flows.items():
    has(parameters, inspect.signature(pkgutil.resolve_name(f"farfield.flows.pipeline.{name}").fn).parameters)

# Upkeep

assert "arrays" in command("store ls own --all-runs") and as_json("store ls own")
command("store verify own --repair")
command("store gc nightly.yaml --older-than 30d")
command(f"store gc own --drop {run} --older-than 30d --embeddings --delete")
