"""A program written against release 0.1.0, which uses each Python name in its manual. Never edit it.

It runs in the folder of the fixture `release-0.1.0`.
"""

import numpy as np
import timm
import torch

import farfield
from farfield import anchoring, detectors, evaluation, geometry, report
from farfield.errors import DamagedArtifactError, FarfieldError, RunFailedError

assert issubclass(RunFailedError, FarfieldError) and issubclass(DamagedArtifactError, FarfieldError)

generator = np.random.default_rng(0)
y = np.arange(300) % 3
X = np.abs(generator.normal(3 * np.eye(3, 8)[y] + 1))
outliers = np.abs(generator.normal(1, 3, (50, 8)))
sets = {"train": (X[:200], y[:200]), "val": (X[200:], y[200:], X[200:, :3]), "ood": {"noise": outliers}}
study = {"name": "arrays", "store": "own", "betas": [], "models": [{"name": "mine", "embeddings": sets}]}
options = {"scheduler": None, "workers": 1, "device": "cpu", "sweep_device": None}
record = farfield.run(study, models=["mine"], quiet=True, verbose=False, **options)
assert record["computed"] and not record["failed"] and record["images_embedded"] == 0
assert farfield.open_store("own", study="arrays", run=record["run"]).models == ["mine"]
assert isinstance(record["notes"], list)

results = farfield.open_store("store", study="sources")
assert isinstance(results, farfield.Results)
assert (results.study, results.metric) == ("sources", "fpr95") and "val" in results.datasets
features = results.features("own", "val")
assert features.embedding.dims == ("sample", "feature") and features.logits.shape == (12, 3)
assert features.label.values[0] == "cat" and features.path.values[0] == "cat/0.png"
assert features.isel(sample=0).embedding.ndim == 1 and features.attrs["zarr"].endswith(".zarr")
assert results.scores("own", "val").dims == ("detector", "beta", "sample")
assert results.scores("own", "val", detector="vim").dims == ("sample",)
assert len(results.neighbours("own", "val", 0, k=2, beta=1)) == 2
assert len(results.neighbours("own", embedding=features.embedding.values[0])) == 5
assert len(results.beta_predictions(protocol="new_model")) and len(results.gains(protocol="new_dataset"))
for name in ("metrics", "intervals", "beta_targets", "regression", "id_only_betas", "ranking", "geometry"):
    assert len(getattr(results, name)()), name
for name in ("correlations", "accuracy", "safety", "safety_summary", "skipped"):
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
assert len(trained.learning_curves(model="ram")) == 1

for name in ("roc_curves", "fpr_by_class", "best_betas", "predicted_against_best", "accuracy_against_fpr"):
    assert getattr(report, name)(results).axes
for name in ("fpr_against_beta", "lid_slope", "correlation_map", "spectra", "ratios", "shifts"):
    assert getattr(report, name)(results).axes
for name in ("separation", "ablation", "reliability", "sensitivity"):
    assert getattr(report, name)(results).axes
assert report.accuracy_by_severity(trained).axes and report.learning_curves(trained).axes
assert report.score_histograms(results, "own", "md", beta=1).axes
report.write_report(farfield.open_store(study), "report.html")

detector = detectors.Mahalanobis(variant="rmd", beta=0.5).fit(X[:200], y[:200])
id_scores, ood_scores = detector.score_samples(X[200:]), detector.score_samples(outliers)
assert 0.5 < evaluation.ood_metrics(id_scores, ood_scores)["auroc"] <= 1
assert len(evaluation.bootstrap_intervals(id_scores, ood_scores)["fpr95"]) == 2
assert evaluation.Threshold.calibrate(id_scores, accept=0.95).value == np.sort(id_scores)[4]
assert evaluation.smooth_ece([0.9] * 10, [1] * 9 + [0]) < 0.01
assert len(evaluation.reliability_curve([0.9] * 10, [1] * 9 + [0])) == 65
head = evaluation.linear_probe(X[:200], y[:200])
for name in ("MaxSoftmax", "MaxLogit", "Energy", "GEN", "ViM", "NNGuide", "SCALE"):
    assert getattr(detectors, name)(head).fit(X).score_samples(outliers).shape == (50,)
assert detectors.KNN(k=3).fit(X).score_samples(outliers).shape == (50,)
moments = geometry.Moments.of(X, y)
assert detectors.Directions(moments).analyse(outliers).terms.shape == (3, 8)
assert len(detectors.beta_targets(results.metrics())) and len(detectors.choose_betas(results.metrics()))
assert detectors.id_only_beta(results.scores("own", "val").values, [0, 1])["md"] == 1
assert isinstance(results.beta_regressor(), detectors.BetaRegressor)
eigenvalues = geometry.spectra(moments)["Sw"]
assert geometry.spectrum_metrics(eigenvalues)["slope"] < 0 < geometry.dimension_metrics(X)["lid_10"]
assert not geometry.spectral_shift(eigenvalues, eigenvalues).any()
assert geometry.nearest_neighbours(X[:1], geometry.radial_map(X, 0), 1)[1].item() == 0

model = anchoring.Anchored(timm.create_model("test_resnet", num_classes=4), alpha=0.2)
images = torch.randn(4, 3, 32, 32)
assert model(images, anchoring.draw_anchors(images)).shape == (4, 4)
model.set_anchors(images[:2])
prediction = model.predict(images)
assert isinstance(prediction, anchoring.Prediction) and prediction.uncertainty.shape == (4,)
assert len(prediction.logits) == len(prediction.embedding) == 4
assert len(anchoring.sensitivity(lambda batch: batch.mean((2, 3)), images, torch.zeros(4).long())) == 200

farfield.export("sources.yaml", "exported", model="own", detector="md", beta=1, accept=0.8, weights=True)
deployed = farfield.load_detector("exported")
assert isinstance(deployed, farfield.Detector) and "md" in deployed.describe()
(verdict,) = deployed.score(["data/val/cat/0.png"])
assert verdict.path.endswith("0.png") and verdict.nearest_class == "cat" and verdict.is_ood in (True, False)
(again,) = deployed.score_embeddings(features.embedding.values[:1], logits=None)
assert np.isclose(again.score, verdict.score, rtol=1e-2) and 0 < verdict.p_value <= 1
module = deployed.module(backbone=True)
assert module(deployed.transform("data/val/cat/0.png")[None]).shape == (1,) and module.threshold.ndim == 0
