"""`open_store`, and everything that can be asked of a run."""

import functools
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from pydantic import TypeAdapter

from farfield._utils.display import html_view
from farfield._utils.names import TRAIN
from farfield.errors import InputError, NotComputedError, abbreviate, require_known
from farfield.query import analyses, detection
from farfield.query.changes import Comparison, compare
from farfield.query.detection import METRIC_COLUMNS
from farfield.query.leaderboard import leaderboard
from farfield.query.provenance import Provenance, inputs_table, provenance
from farfield.query.recommendation import Recommendation, has_recommendation, recommendation
from farfield.query.versus import compare_models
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
from farfield.study.ownership import changed_keys, possible_names, recorded_owner
from farfield.writing import Destination, input_paths
from farfield.writing.kinds import OutputKind

if TYPE_CHECKING:
    import xarray as xr
    from numpy.typing import ArrayLike

    from farfield.detectors.regression import BetaRegressor
    from farfield.features.extraction.given_images import ImageLike


log = logging.getLogger(__name__)


def locate(source: StudyLike) -> tuple[Store, Study | None]:
    """Open the store of a study file or mapping, or one given by its own path, which has no study."""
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
    """Open the results of a study. Nothing is computed or written.

    Parameters
    ----------
    source
        A study file, a study as a mapping, or a store's folder or `s3://` address.
    study
        The study's name, if the store holds several.
    run
        The id of an earlier run, from `Results.runs`.

    Returns
    -------
    Results
        The latest run, unless `run` is given.

    Raises
    ------
    NotComputedError
        If the study has not been run.

    Examples
    --------
    >>> results = farfield.open_store("study.yaml")  # doctest: +SKIP
    >>> print(results.recommendation())  # doctest: +SKIP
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
        lacking = f"{name} has no results" if name else "No study has results"
        raise NotComputedError(f"{lacking} in {store.location} yet. `farfield run` computes them.")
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
    """One run of a study, from `open_store`.

    Tables hold what is finished, and `unfinished()` lists the rest. A higher score always means more
    in-distribution. An unknown name raises `UnknownNameError`, and a result that the run lacks raises
    `NotComputedError`.

    Attributes
    ----------
    definition
        The study as it is now, or None if the results were opened by the store's path.
    is_latest
        Whether this is the latest run of `definition`, and was not asked for by its id.
    changed_keys
        The keys of the study that have changed since this run.
    outdated
        A warning about those changes, if there are any.
    view
        The run's catalog and store, for farfield's other packages.
    """

    def __init__(self, view: View, definition: Study | None = None) -> None:
        self.view, self.definition = view, definition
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
        """Return the study's name."""
        return self.view.catalog.run.study

    @property
    def run(self) -> str:
        """Return this run's id, which `open_store(..., run=)` accepts."""
        return self.view.catalog.run.id

    @property
    def models(self) -> list[str]:
        """List the names of the study's models."""
        return list(self.view.summary.models)

    @property
    def datasets(self) -> list[str]:
        """List the names of the study's data sets."""
        return list(self.view.summary.datasets)

    @property
    def metric(self) -> str:
        """Return the convention of FPR that selects beta in this study: `fpr95` or `fpr95_openood`."""
        return self.view.summary.metric

    # Samples

    def features(self, model: str, dataset: str) -> "xr.Dataset":
        """Open one model's embeddings of one data set. Rows are read only when they are used.

        Parameters
        ----------
        model, dataset
            Their names in the study.

        Returns
        -------
        xarray.Dataset
            `embedding` (sample, feature); `label`, `path` and `digest` (sample); and `logits` (sample, logit)
            if the model has any. Its `sel` also takes `path` and `digest`.

        Examples
        --------
        >>> results.features("resnet50", "val").sel(path="oak/0002.png").embedding.values  # doctest: +SKIP
        """
        from farfield.query import arrays

        return arrays.features(self.view, model, dataset)

    def scores(self, model: str, dataset: str, detector: str | None = None) -> "xr.DataArray":
        """Load the scores of one data set. Higher means more in-distribution.

        Parameters
        ----------
        model, dataset
            Their names in the study.
        detector
            One detector's name. The default is the Mahalanobis variants `md`, `rmd` and `mmd`.

        Returns
        -------
        xarray.DataArray
            Of shape (detector, beta, sample) by default, (beta, sample) for one Mahalanobis variant, and
            (sample,) for any other detector.

        Examples
        --------
        >>> results.scores("resnet50", "val").sel(detector="rmd", beta=0.5)  # doctest: +SKIP
        """
        from farfield.query import arrays

        return arrays.scores(self.view, model, dataset, detector)

    def samples(self, model: str, dataset: str, *, beta: float = 1.0) -> pd.DataFrame:
        """Tabulate each image of a data set with its scores.

        Parameters
        ----------
        model, dataset
            Their names in the study.
        beta
            The beta of the Mahalanobis variants. It must be one of the study's.

        Returns
        -------
        pandas.DataFrame
            Indexed by `sample`, with `path`, `label`, `digest` and a column for each detector. Train has no
            scores.

        Examples
        --------
        >>> results.samples("resnet50", "val").nsmallest(10, "md")  # doctest: +SKIP
        """
        return detection.samples(self.view, model, dataset, beta)

    def neighbours(
        self,
        model: str,
        dataset: str | None = None,
        sample: int | str | Iterable[int | str] | None = None,
        *,
        embedding: "ArrayLike | None" = None,
        image: "ImageLike | Iterable[ImageLike] | None" = None,
        among: str = TRAIN,
        k: int = 5,
        beta: float = 1.0,
        device: str = "auto",
    ) -> pd.DataFrame:
        """Find the rows of a set that are nearest to some samples, embeddings or new images.

        Parameters
        ----------
        model
            A model's name in the study.
        dataset, sample
            A data set's name, and the number or the path of a sample in it, or a list of those.
        embedding
            Rows of shape (d,) or (N, d), in place of `dataset` and `sample`.
        image
            A new image as `Detector.score` takes it, or a list of them. This loads the model's network.
        among
            The data set to search. A query from that set finds itself first.
        k
            How many neighbours to find.
        beta
            The radial map that is applied first: 0 leaves rows as they are, and 1 gives them unit length.
        device
            Where the network runs, for `image`.

        Returns
        -------
        pandas.DataFrame
            The `sample` number, `label`, `path` and `distance` of `k` rows, the nearest first. For several
            queries, `query` says whose they are. A notebook shows the pictures, if the images are at hand.

        Examples
        --------
        >>> results.neighbours("resnet50", "val", "oak/0002.png", k=3)  # doctest: +SKIP
        >>> results.neighbours("resnet50", image=["new/1.jpg", "new/2.jpg"], among="val")  # doctest: +SKIP
        """
        from farfield.query import neighbours

        self.view.check_names(model, among)
        given = [item is not None for item in (dataset, embedding, image)]
        if sum(given) != 1 or (dataset is None) != (sample is None):
            raise InputError("Give either a data set and a sample, or an embedding, or an image.")
        if dataset is not None:
            queries = neighbours.of_samples(self, model, dataset, sample)
        elif embedding is not None:
            queries = neighbours.of_embeddings(embedding)
        else:
            assert image is not None
            queries = neighbours.of_images(self, model, image, device)
        return neighbours.neighbours(self, model, queries, among, k, beta)

    def projection(self, model: str) -> pd.DataFrame:
        """Place a sample of train, val and the OOD sets on a map, by t-SNE of the rows at unit length.

        Parameters
        ----------
        model
            A model's name in the study.

        Returns
        -------
        pandas.DataFrame
            The `dataset`, `sample`, `label`, `path`, `x` and `y` of at most 1,500 rows. Close points are
            similar images, but the gaps between groups mean little.
        """
        from farfield.query.projection import projection

        return projection(self.view, model)

    # Detection

    @functools.cached_property
    def _metrics(self) -> pd.DataFrame:
        return detection.sourced_metrics(self.view)

    def metrics(self) -> pd.DataFrame:
        """Tabulate how well each detector separates each OOD set from val.

        Returns
        -------
        pandas.DataFrame
            A row for each `model`, `dataset`, `detector` and `beta`, with the set's `group`, `auroc`,
            `aupr_in`, `aupr_out`, `fpr95` and `fpr95_openood`. `beta` is NaN for a detector that has none.

        Examples
        --------
        >>> results.metrics().query("detector == 'md' and beta == 1")  # doctest: +SKIP
        """
        return self._metrics[METRIC_COLUMNS].copy()

    def intervals(self) -> pd.DataFrame:
        """Tabulate AUROC and both FPRs with their 95% bootstrap intervals.

        Returns
        -------
        pandas.DataFrame
            The rows of `metrics()`. Each of the three metrics also has columns that end in `_low` and
            `_high`.
        """
        return detection.intervals(self.view, self._metrics)

    def beta_targets(self) -> pd.DataFrame:
        """Tabulate the best beta for each model, OOD set and Mahalanobis variant.

        Returns
        -------
        pandas.DataFrame
            The rows of `metrics()` at those betas. `on_edge` marks a beta at an end of the grid.
        """
        best, betas = self.beta_predictions().query("selector == 'oracle'"), self.view.summary.betas
        return (
            best[METRIC_COLUMNS]
            .assign(on_edge=best["beta"].isin([betas[0], betas[-1]]))
            .reset_index(drop=True)
        )

    def beta_predictions(self, protocol: str = "new_dataset") -> pd.DataFrame:
        """Tabulate the beta that each selector chose.

        Parameters
        ----------
        protocol
            What the regression was fitted without: the OOD set (`new_dataset`), or both the OOD set and the
            model (`new_model`).

        Returns
        -------
        pandas.DataFrame
            The rows of `metrics()` at those betas, with the `selector`, and its paired `gain` in FPR over
            beta = 1. `gain_low` and `gain_high` are the gain's 95% interval.
        """
        return detection.choices(self.view, self._metrics, protocol)

    def gains(self, protocol: str = "new_dataset") -> pd.DataFrame:
        """Average each selector's FPR, and its paired gain over beta = 1, over a model's OOD sets.

        Parameters
        ----------
        protocol
            What the regression was fitted without: the OOD set (`new_dataset`), or both the OOD set and the
            model (`new_model`).

        Returns
        -------
        pandas.DataFrame
            A row for each `model`, `detector` and `selector`, with the study's metric, `gain`, `gain_low`,
            `gain_high` and the number of `sets`.
        """
        return detection.gains(self.view, self._metrics, protocol)

    def regression(self) -> pd.DataFrame:
        """Tabulate how well the regression predicts the best beta.

        Returns
        -------
        pandas.DataFrame
            A row for each `detector` and `protocol`, with the number of `cases`, the `mae` and `r2` of the
            predicted beta, and the study's metric at that beta.
        """
        return detection.regression(self.view)

    def beta_regressor(self, detector: str = "md") -> "BetaRegressor":
        """Load the regression that was fitted to the whole study.

        Parameters
        ----------
        detector
            A Mahalanobis variant: `md`, `rmd` or `mmd`.

        Returns
        -------
        BetaRegressor
            It predicts beta for a new backbone from the geometry of its embeddings.

        Raises
        ------
        NotComputedError
            If the study has too few models or OOD sets for a regression.
        """
        from farfield.detectors.regression import BetaRegressor

        selection = self.view.load(Selection)
        if selection.no_regression:
            raise NotComputedError(f"The regression was skipped: {selection.no_regression}.")
        require_known("detector with a beta", detector, selection.regressors)
        return TypeAdapter(BetaRegressor).validate_python(selection.regressors[detector])

    def id_only_betas(self) -> pd.DataFrame:
        """Tabulate the beta that ID data alone suggests. It needs no OOD set.

        Returns
        -------
        pandas.DataFrame
            The `beta` of each `model` and `detector`.
        """
        rows = [
            (entry.model, *item)
            for entry, betas in self.view.each(IdOnly)
            for item in betas.by_detector.items()
        ]
        return pd.DataFrame(rows, columns=["model", "detector", "beta"])

    def recommendation(self) -> Recommendation:
        """Return the backbone, detector and beta to use.

        Returns
        -------
        Recommendation
            The choice, with the FPR to expect and how it was made.

        Examples
        --------
        >>> best = results.recommendation()  # doctest: +SKIP
        >>> best.model, best.detector, best.beta, best.fpr  # doctest: +SKIP
        """
        return recommendation(self.view)

    def leaderboard(self, *, full_spectrum: bool = False) -> pd.DataFrame:
        """Average each detector's metrics over each group of OOD sets.

        Parameters
        ----------
        full_spectrum
            Count the shifted sets as ID, together with val.

        Returns
        -------
        pandas.DataFrame
            A row for each `model`, `detector`, `setting` and `group`, with AUROC and both FPRs, their 95%
            intervals, the ID `accuracy` and the number of `sets`. Mahalanobis has a setting at beta 0, at 1,
            as tuned, and by the `oracle`, which sees the OOD set and so is only a bound.

        Examples
        --------
        >>> results.leaderboard().query("not oracle").sort_values("fpr95")  # doctest: +SKIP
        """
        kept = None if full_spectrum else kept_table(self.view.store, self.view.catalog.run, "leaderboard")
        if kept is not None:
            return kept
        return leaderboard(self.view, self._metrics, full_spectrum=full_spectrum)

    def compare_models(self, first: str, second: str, *, beta: float = 1.0) -> pd.DataFrame:
        """Compare two backbones on the same images, with a paired 95% interval for each difference.

        Parameters
        ----------
        first, second
            Their names in the study.
        beta
            The beta of the Mahalanobis variants. It must be one of the study's.

        Returns
        -------
        pandas.DataFrame
            A row for each `detector`, `dataset` and `metric` that both have, with the means as `all sets`.
            `difference` is `first` less `second`, and lies between `low` and `high`. `beyond_noise` says
            that this interval excludes 0. It is not `paired` where precomputed sets differ in size.

        Examples
        --------
        >>> results.compare_models("dino", "resnet50").query("dataset == 'all sets'")  # doctest: +SKIP
        """
        return compare_models(self.view, self._metrics, first, second, beta)

    def tuning(self) -> pd.DataFrame:
        """Tabulate the candidate settings that were tried on the tuning sets.

        Returns
        -------
        pandas.DataFrame
            A row for each `model`, `detector` and `setting`, with its `beta`, its mean `auroc` and FPR, and
            whether it was `chosen`.
        """
        return detection.tuning(self.view)

    # Geometry

    def geometry(self) -> pd.DataFrame:
        """Tabulate the geometry metrics of the embeddings.

        Returns
        -------
        pandas.DataFrame
            The `value` of each `model`, `dataset`, `matrix` and `metric`.
        """
        return self.view.gather(Geometry, lambda output: output.geometry, ["matrix", "metric", "value"])

    def spectra(self, model: str | None = None) -> pd.DataFrame:
        """Tabulate the eigenvalues of the total (C), within-class (Sw) and between-class (Sb) scatter.

        Parameters
        ----------
        model
            One model's name. The default is all.

        Returns
        -------
        pandas.DataFrame
            The `eigenvalue` of each `model`, `dataset`, `matrix` and `rank`. Rank 1 is the largest.
        """
        return analyses.spectra(self.view, model)

    def ratios(self, model: str | None = None) -> pd.DataFrame:
        """Divide the spectra by each other: Sb/Sw, Sb/C and Sw/C.

        Parameters
        ----------
        model
            One model's name. The default is all.

        Returns
        -------
        pandas.DataFrame
            A row for each `model`, `dataset`, `ratio` and `rank`, with the ratio of the eigenvalues
            (`by_rank`) and of the traces (`by_trace`).
        """
        return analyses.ratios(self.spectra(model))

    def shifts(self, model: str | None = None, relative_to: str | None = None) -> pd.DataFrame:
        """Compute each eigenvalue's relative change from its value on train.

        Parameters
        ----------
        model
            One model's name. The default is all.
        relative_to
            Another model's name, to compare with its spectrum on the same data set instead.

        Returns
        -------
        pandas.DataFrame
            The `shift` of each `model`, `dataset`, `matrix` and `rank`. 0 is no change.
        """
        spectra = self.spectra(model)
        if relative_to is not None:
            return analyses.shifts(
                spectra[spectra["model"] != relative_to], self.spectra(relative_to), ["dataset"]
            )
        return analyses.shifts(
            spectra[spectra["dataset"] != TRAIN], spectra[spectra["dataset"] == TRAIN], ["model"]
        )

    def separation(self, model: str | None = None) -> pd.DataFrame:
        """Tabulate what each eigen-direction adds to the distance on an OOD set, less what it adds on val.

        Parameters
        ----------
        model
            One model's name. The default is all.

        Returns
        -------
        pandas.DataFrame
            The `separation` of each `model`, `dataset`, `detector` and `rank`, at beta = 0.
        """
        return self.view.gather(
            Ablation, lambda output: output.separation, ["detector", "rank", "separation"], model
        )

    def ablation(self, model: str | None = None) -> pd.DataFrame:
        """Tabulate the FPR when only some eigen-directions are used.

        Parameters
        ----------
        model
            One model's name. The default is all.

        Returns
        -------
        pandas.DataFrame
            Both FPRs for each `model`, `dataset`, `detector`, `order` and number of `directions`. The order
            `forward` takes the directions of largest variance, and `backward` those of smallest.
        """
        return self.view.gather(
            Ablation,
            lambda output: output.ablation,
            ["detector", "order", "directions", "fpr95", "fpr95_openood"],
            model,
        )

    def correlations(self) -> pd.DataFrame:
        """Correlate each geometry metric with the FPR at beta = 0, across 3 or more models.

        Returns
        -------
        pandas.DataFrame
            A row for each `detector`, `matrix` and `metric`, with `spearman`, its `p` and the `n` of models.
        """
        columns = ["detector", "matrix", "metric", "spearman", "p", "n"]
        return self.view.gather(Correlation, lambda output: output.correlations, columns)[columns]

    def ranking(self) -> pd.DataFrame:
        """Rank the backbones by `lid_slope`, nearest zero first.

        Returns
        -------
        pandas.DataFrame
            A row for each `model`, with `lid_slope`, `lid_25`, the `slope` of Sw, `accuracy` on val and
            `id_only_beta`. Where `few_rows` is true, `lid_slope` depends on the number of train rows.
        """
        return analyses.ranking(self.view)

    # Safety

    def accuracy(self) -> pd.DataFrame:
        """Tabulate the accuracy on val and on the shifted sets.

        Returns
        -------
        pandas.DataFrame
            A row for each `model` and `dataset`, with the `source` of the predictions, `accuracy`,
            `nearest_class_accuracy` and `smooth_ece`.
        """
        return analyses.accuracy(self.view)

    def safety(self) -> pd.DataFrame:
        """Tabulate the safety measures of the anchoring paper.

        Returns
        -------
        pandas.DataFrame
            The `value` of each `model`, `dataset` and `metric`. The metrics are `accuracy`, `smooth_ece`,
            `energy_auroc` and `probe_accuracy`.
        """
        return analyses.safety(self.view, self._metrics)

    def safety_summary(self) -> pd.DataFrame:
        """Average the safety measures over data sets, and then over training seeds.

        Returns
        -------
        pandas.DataFrame
            A row for each `configuration` and `measure`, with the `mean`, the standard `deviation` and the
            number of `seeds`.
        """
        return analyses.safety_summary(self.view, self.safety(), self._metrics)

    def reliability(self, model: str | None = None) -> pd.DataFrame:
        """Tabulate the reliability diagrams: smoothed accuracy against confidence.

        Parameters
        ----------
        model
            One model's name. The default is all.

        Returns
        -------
        pandas.DataFrame
            For each `model` and `dataset`, the `accuracy` and the `density` of samples at each `confidence`.
        """
        return self.view.gather(
            Accuracy, lambda output: output.reliability, ["confidence", "accuracy", "density"], model
        )

    def sensitivity(self, model: str | None = None) -> pd.DataFrame:
        """Tabulate how predictions change as noisy val images are pushed in random directions.

        Parameters
        ----------
        model
            One model's name. The default is all.

        Returns
        -------
        pandas.DataFrame
            The `entropy` and `accuracy` of each `model`, `direction` and `strength`.
        """
        columns = ["direction", "strength", "entropy", "accuracy"]
        return self.view.gather(Sensitivity, lambda output: output.sensitivity, columns, model).drop(
            columns="dataset"
        )

    def learning_curves(self, model: str | None = None) -> pd.DataFrame:
        """Tabulate the training of the networks that the study trained.

        Parameters
        ----------
        model
            One model's name. The default is all.

        Returns
        -------
        pandas.DataFrame
            The `loss`, `accuracy`, `learning_rate` and `seconds` of each `model` and `epoch`.
        """
        columns = ["epoch", "loss", "accuracy", "learning_rate", "seconds"]
        return self.view.gather(Train, lambda output: output.curve, columns, model).drop(columns="dataset")

    # The run itself

    def inputs(self) -> pd.DataFrame:
        """Tabulate how each data set was read.

        Returns
        -------
        pandas.DataFrame
            A row for each data set, with its format, its counts, the source of its labels, and what was left
            out.
        """
        return inputs_table(self.view)

    def skipped(self) -> pd.DataFrame:
        """List the images that `on_error: skip` left out.

        Returns
        -------
        pandas.DataFrame
            Each image's `dataset`, `path` and `reason`.
        """
        return self.view.gather(Index, lambda output: output.skipped, ["path", "reason"]).drop(
            columns="model"
        )

    def unfinished(self) -> pd.DataFrame:
        """List the steps that failed or are pending.

        Returns
        -------
        pandas.DataFrame
            Each one's `step`, `model`, `dataset`, `state` and `error`. It is empty if the run is complete.
        """
        rows = dict.fromkeys(
            (*e.slot[:3], e.state, e.error) for e in self.view.catalog.entries if e.state != "done"
        )
        return pd.DataFrame(list(rows), columns=["step", "model", "dataset", "state", "error"])

    def runs(self) -> pd.DataFrame:
        """List the study's kept runs, the oldest first.

        Returns
        -------
        pandas.DataFrame
            The id of each `run`, when it was `published`, and whether it is `current` or `thinned`.
        """
        runs = list_runs(self.view.store, self.study)
        latest = current(runs)
        rows = [(run.id, parse_time(run.published_at), run == latest, run.thinned) for run in runs]
        return pd.DataFrame(rows, columns=["run", "published", "current", "thinned"])

    def compare(self, other: "Results | str") -> Comparison:
        """Find what changed from another run to this one.

        Parameters
        ----------
        other
            The earlier run's results, or its id.

        Returns
        -------
        Comparison
            The `inputs` that differ, and the `metrics` that changed, with 95% intervals.

        Examples
        --------
        >>> results.compare(results.runs()["run"].iloc[0]).headline("fpr95")  # doctest: +SKIP
        """
        if isinstance(other, str):
            other = open_store(self.view.store.location, self.study, other)
        return compare(other.view, self.view)

    def provenance(self) -> Provenance:
        """Collect the versions, devices, digests and settings behind this run.

        Returns
        -------
        dict
            With the keys `study`, `run`, `published`, `versions`, `platform`, `settings`, `models` and
            `datasets`.
        """
        return provenance(self.view)
