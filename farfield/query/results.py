"""`open_store`, and everything that can be asked of a run."""

import functools
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from pydantic import TypeAdapter

from farfield._utils.html import html_view
from farfield._utils.names import TRAIN
from farfield.errors import InputError, NotComputedError, abbreviate, require_known
from farfield.query import detection, geometry, safety
from farfield.query.changes import Comparison, compare
from farfield.query.detection import METRIC_COLUMNS
from farfield.query.leaderboard import leaderboard
from farfield.query.provenance import Provenance, inputs_table, provenance
from farfield.query.recommendation import Recommendation, has_recommendation, recommendation
from farfield.query.samples import samples
from farfield.query.view import View
from farfield.steps.comparison import Correlation, Selection
from farfield.steps.datasets import Index
from farfield.steps.geometry import Ablation, Geometry
from farfield.steps.metrics import IdOnly
from farfield.steps.safety import Accuracy, Sensitivity
from farfield.steps.training import Train
from farfield.storage.catalog import RunStore, current, find_catalog, kept_table, list_runs
from farfield.storage.provenance import parse_time
from farfield.storage.store import Store
from farfield.study import Study, StudyLike, load_study
from farfield.study.changes import changed_keys
from farfield.study.ownership import possible_names, recorded_owner
from farfield.writing import Destination, input_paths
from farfield.writing.kinds import OutputKind

if TYPE_CHECKING:
    import xarray as xr
    from numpy.typing import ArrayLike

    from farfield.detectors.regression import BetaRegressor


log = logging.getLogger(__name__)


def locate(source: StudyLike) -> tuple[Store, Study | None]:
    """The store that a study file names, with that study; or a store that is given by its own path."""
    if not isinstance(source, Mapping):
        text = os.fspath(source)
        if "://" in text or Path(text).is_dir():
            store = Store(text if "://" in text else str(Path(text).absolute()))
            if not store.exists():
                raise InputError(f"{text} is not a farfield store. Give a store's folder, or a study file.")
            return store, None
    study = load_study(source)
    store = Store(study.store)
    if not store.exists():
        raise NotComputedError(
            f"The study {study.name} has no results in {study.store} yet. `farfield run` computes them."
        )
    return store, possible_names(study)[0]


def open_store(source: StudyLike, study: str | None = None, run: str | None = None) -> "Results":
    """The latest results of a study, from its file or its store.

    `study` chooses among the studies of a shared store, and `run` gives an earlier run by its id.
    """
    store, defined = locate(source)
    runs = list_runs(store)
    names = sorted({item.study for item in runs})
    name = study or (defined.name if defined else next((item.study for item in runs if item.id == run), None))
    if name is None and len(names) > 1:
        raise InputError(
            f"{store.location} holds several studies: {abbreviate(names)}. Choose one with `study=` "
            "or --study."
        )
    if study:
        require_known("study", study, names)
    catalog = find_catalog(store, name or names[0], run) if names else None
    if catalog is None:
        raise NotComputedError(
            f"{name or 'No study'} has {'no ' * bool(name)}results in {store.location} yet. `farfield "
            "run` computes them."
        )
    results = Results(View(RunStore(store.location, catalog.run), catalog), defined)
    results.is_latest = run is None and name == (defined and defined.name)
    if defined and results.is_latest and (changed := changed_keys(defined, results.view.summary)):
        results.changed_keys = changed
        results.outdated.append(
            f"The study has changed since this run, in {abbreviate(changed)}. These results are those of "
            "the old study: `farfield run` brings them up to date."
        )
        log.warning(results.outdated[0])
    return results


def output_destination(results: "Results", path: str | os.PathLike[str], kind: OutputKind) -> Destination:
    """Check a path to write to, which must not be the study file or one of its inputs."""
    owner = None if results.definition else recorded_owner(results.view.store, results.study)
    return Destination(Path(path), kind, input_paths(owner.study if owner else results.definition))


class Results:
    """One run of a study. Tables hold what is finished; `unfinished()` lists the rest.

    Everywhere, a higher score means more in-distribution.
    """

    def __init__(self, view: View, defined: Study | None = None) -> None:
        self.view, self.definition = view, defined
        self.is_latest = False
        self.changed_keys: list[str] = []
        self.outdated: list[str] = []

    def __repr__(self) -> str:
        models, datasets = abbreviate(self.models), abbreviate(self.datasets)
        return f"<Results of {self.study}, run {self.run}: {models}; on {datasets}>"

    def _repr_html_(self) -> str:
        lines = [f"Models: {abbreviate(self.models)}.", f"Data sets: {abbreviate(self.datasets)}."]
        if has_recommendation(self.view):
            lines.append(f"Recommended: {self.recommendation()}")
        pair = f"{self.models[0]!r}, 'val'"
        ask = [".leaderboard()", ".metrics()", f".samples({pair})", f".features({pair})", ".compare(RUN)"]
        tables = {"Not finished": self.unfinished()}
        return html_view(f"Results of {self.study}, run {self.run}", [*self.outdated, *lines], tables, ask)

    @property
    def study(self) -> str:
        """The study's name."""
        return self.view.catalog.run.study

    @property
    def run(self) -> str:
        """This run's id, which `open_store(..., run=)` accepts."""
        return self.view.catalog.run.id

    @property
    def models(self) -> list[str]:
        """The names of the study's models."""
        return list(self.view.summary.models)

    @property
    def datasets(self) -> list[str]:
        """The names of the study's data sets."""
        return list(self.view.summary.datasets)

    @property
    def metric(self) -> str:
        """The convention of FPR that selects beta in this study."""
        return self.view.summary.metric

    # Samples

    def features(self, model: str, dataset: str) -> "xr.Dataset":
        """Lazy `embedding` (sample, feature), with `label`, `path`, and `logits` if the model has any."""
        from farfield.query import arrays

        return arrays.features(self.view, model, dataset)

    def scores(self, model: str, dataset: str, detector: str | None = None) -> "xr.DataArray":
        """Scores by (detector, beta, sample). One variant gives (beta, sample), and a rival (sample,)."""
        from farfield.query import arrays

        return arrays.scores(self.view, model, dataset, detector)

    def samples(self, model: str, dataset: str, *, beta: float = 1.0) -> pd.DataFrame:
        """A row for each image: `path`, `label`, `digest`, and each detector's score. Train has no scores."""
        return samples(self.view, model, dataset, beta)

    def neighbours(
        self,
        model: str,
        dataset: str | None = None,
        sample: int | str | None = None,
        *,
        embedding: "ArrayLike | None" = None,
        k: int = 5,
        beta: float = 1.0,
    ) -> pd.DataFrame:
        """The train rows nearest, at `beta`, to a sample (by number or path) or to an `embedding`."""
        from farfield.query import arrays

        if embedding is None and dataset is not None and sample is not None:
            embedding = arrays.find_row(self.view, model, dataset, sample)
        elif embedding is None or dataset is not None:
            raise InputError("Give either a data set and a sample, or an embedding.")
        return arrays.neighbours(self.view, model, embedding, k, beta)

    # Detection

    @functools.cached_property
    def _metrics(self) -> pd.DataFrame:
        return detection.sourced_metrics(self.view)

    def metrics(self) -> pd.DataFrame:
        """AUROC, AUPR and both FPRs for each model, OOD set, detector and beta. A rival's beta is NaN."""
        return self._metrics[METRIC_COLUMNS].copy()

    def intervals(self) -> pd.DataFrame:
        """The rows of `metrics()`, with 95% bootstrap intervals on AUROC and both FPRs."""
        return detection.intervals(self.view, self._metrics)

    def beta_targets(self) -> pd.DataFrame:
        """The rows of `metrics()` at each best beta. `on_edge` marks one at an end of the grid."""
        best, betas = self.beta_predictions().query("selector == 'oracle'"), self.view.summary.betas
        return (
            best[METRIC_COLUMNS]
            .assign(on_edge=best["beta"].isin([betas[0], betas[-1]]))
            .reset_index(drop=True)
        )

    def beta_predictions(self, protocol: str = "new_dataset") -> pd.DataFrame:
        """The rows of `metrics()` that each `selector` chose, with its paired `gain` in FPR over beta = 1.

        Under the protocol `new_model`, the regression has seen neither the OOD set nor the model.
        """
        return detection.choices(self.view, self._metrics, protocol)

    def gains(self, protocol: str = "new_dataset") -> pd.DataFrame:
        """Each selector's FPR and paired gain over beta = 1, as means over that model's OOD `sets`."""
        return detection.gains(self.view, self._metrics, protocol)

    def regression(self) -> pd.DataFrame:
        """The regression's MAE, R^2 and FPR under both protocols."""
        return detection.regression(self.view)

    def beta_regressor(self, detector: str = "md") -> "BetaRegressor":
        """The regression fitted to the whole study, to predict beta for a new backbone."""
        from farfield.detectors.regression import BetaRegressor

        selection = self.view.load(Selection)
        if selection.no_regression:
            raise NotComputedError(f"The regression was skipped: {selection.no_regression}.")
        require_known("detector with a beta", detector, selection.regressors)
        return TypeAdapter(BetaRegressor).validate_python(selection.regressors[detector])

    def id_only_betas(self) -> pd.DataFrame:
        """The beta that ID data alone suggests, for each model and variant. It needs no OOD set."""
        rows = [
            (entry.model, *item)
            for entry, betas in self.view.each(IdOnly)
            for item in betas.by_detector.items()
        ]
        return pd.DataFrame(rows, columns=["model", "detector", "beta"])

    def recommendation(self) -> Recommendation:
        """The backbone, detector and beta to use, with the FPR to expect."""
        return recommendation(self.view)

    def leaderboard(self, *, full_spectrum: bool = False) -> pd.DataFrame:
        """Means over each group of OOD sets, with 95% intervals and ID accuracy.

        Mahalanobis has a `setting` at beta 0, at 1, as tuned, and by the `oracle`, which is a bound.
        `full_spectrum` counts the shifted sets as ID.
        """
        kept = None if full_spectrum else kept_table(self.view.store, self.view.catalog.run, "leaderboard")
        if kept is not None:
            return kept
        return leaderboard(self.view, self._metrics, full_spectrum=full_spectrum)

    def tuning(self) -> pd.DataFrame:
        """Each candidate setting's mean figures on the tuning sets, and whether it was `chosen`."""
        return detection.tuning(self.view)

    # Geometry

    def geometry(self) -> pd.DataFrame:
        """Each geometry metric, by model, data set and matrix."""
        return self.view.gather(Geometry, lambda output: output.geometry, ["matrix", "metric", "value"])

    def spectra(self, model: str | None = None) -> pd.DataFrame:
        """The eigenvalues of each matrix on each data set, by `rank` from 1."""
        return geometry.spectra(self.view, model)

    def ratios(self, model: str | None = None) -> pd.DataFrame:
        """Sb/Sw, Sb/C and Sw/C, by rank and by trace."""
        return geometry.ratios(self.spectra(model))

    def shifts(self, model: str | None = None, relative_to: str | None = None) -> pd.DataFrame:
        """Each spectrum's relative change from train, or from that of the model `relative_to`."""
        spectra = self.spectra(model)
        if relative_to is not None:
            return geometry.shifts(
                spectra[spectra["model"] != relative_to], self.spectra(relative_to), ["dataset"]
            )
        return geometry.shifts(
            spectra[spectra["dataset"] != TRAIN], spectra[spectra["dataset"] == TRAIN], ["model"]
        )

    def separation(self, model: str | None = None) -> pd.DataFrame:
        """What each eigen-direction adds to the distance on an OOD set, less what it adds on val."""
        return self.view.gather(
            Ablation, lambda output: output.separation, ["detector", "rank", "separation"], model
        )

    def ablation(self, model: str | None = None) -> pd.DataFrame:
        """FPR from only the first (`forward`) or the last (`backward`) so many `directions`."""
        return self.view.gather(
            Ablation,
            lambda output: output.ablation,
            ["detector", "order", "directions", "fpr95", "fpr95_openood"],
            model,
        )

    def correlations(self) -> pd.DataFrame:
        """Spearman's rho across 3 or more models, of each metric with each variant's FPR at beta = 0."""
        columns = ["detector", "matrix", "metric", "spearman", "p", "n"]
        return self.view.gather(Correlation, lambda output: output.correlations, columns)[columns]

    def ranking(self) -> pd.DataFrame:
        """The backbones by `lid_slope`, nearest zero first. It drifts with N where `few_rows` is true."""
        return geometry.ranking(self.view)

    # Safety

    def accuracy(self) -> pd.DataFrame:
        """Accuracy on val and the shifted sets, with the `source` of the predictions."""
        return safety.accuracy(self.view)

    def safety(self) -> pd.DataFrame:
        """`accuracy`, `smooth_ece`, `energy_auroc` and `probe_accuracy` for each model and data set."""
        return safety.safety(self.view, self._metrics)

    def safety_summary(self) -> pd.DataFrame:
        """Those measures averaged over sets, with their mean and deviation over training seeds."""
        return safety.safety_summary(self.view, self.safety(), self._metrics)

    def reliability(self, model: str | None = None) -> pd.DataFrame:
        """Smoothed accuracy against confidence."""
        return self.view.gather(
            Accuracy, lambda output: output.reliability, ["confidence", "accuracy", "density"], model
        )

    def sensitivity(self, model: str | None = None) -> pd.DataFrame:
        """Entropy and accuracy as noisy val images are pushed in random directions."""
        columns = ["direction", "strength", "entropy", "accuracy"]
        return self.view.gather(Sensitivity, lambda output: output.sensitivity, columns, model).drop(
            columns="dataset"
        )

    def learning_curves(self, model: str | None = None) -> pd.DataFrame:
        """Each epoch of the networks that were trained here."""
        columns = ["epoch", "loss", "accuracy", "learning_rate", "seconds"]
        return self.view.gather(Train, lambda output: output.curve, columns, model).drop(columns="dataset")

    # The run itself

    def inputs(self) -> pd.DataFrame:
        """How each data set was read: its format, counts, source of labels, and what was left out."""
        return inputs_table(self.view)

    def skipped(self) -> pd.DataFrame:
        """The images that `on_error: skip` left out."""
        return self.view.gather(Index, lambda output: output.skipped, ["path", "reason"]).drop(
            columns="model"
        )

    def unfinished(self) -> pd.DataFrame:
        """The steps that failed, with their errors, and those that are pending."""
        rows = dict.fromkeys(
            (*e.slot[:3], e.state, e.error) for e in self.view.catalog.entries if e.state != "done"
        )
        return pd.DataFrame(list(rows), columns=["step", "model", "dataset", "state", "error"])

    def runs(self) -> pd.DataFrame:
        """This study's kept runs, the oldest first."""
        runs = list_runs(self.view.store, self.study)
        latest = current(runs)
        rows = [(run.id, parse_time(run.published_at), run == latest, run.thinned) for run in runs]
        return pd.DataFrame(rows, columns=["run", "published", "current", "thinned"])

    def compare(self, other: "Results | str") -> Comparison:
        """What changed from the run `other`, given by its results or its id, to this one."""
        if isinstance(other, str):
            other = open_store(self.view.store.location, self.study, other)
        return compare(other.view, self.view)

    def provenance(self) -> Provenance:
        """The versions, devices, digests and settings behind this run."""
        return provenance(self.view)
