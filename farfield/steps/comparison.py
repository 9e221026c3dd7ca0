"""The steps that compare models.

Display names must stay out of keys, so these steps number the models, OOD sets and rivals, in an order that
the keys decide. Rival 0 is the Mahalanobis family. In their outputs a model is known by the key of its
`id_only` step, and a row of metrics by `source`, the key of the step that measured it.
"""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NotRequired, TypedDict

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import JsonObject
from farfield._utils.names import OOD_METRICS, TRAIN, VAL
from farfield.steps.base import Ref, RunContext, Step
from farfield.steps.geometry import Geometry, GeometryTables
from farfield.steps.graph import Graph
from farfield.steps.metrics import Bootstrap, IdOnly, IdOnlyBetas, Metrics, MetricsTable, Replicates
from farfield.steps.outputs import Output, table
from farfield.steps.safety import Accuracy, Predictions
from farfield.study.inputs import StudyInputs

if TYPE_CHECKING:
    import pandas as pd

Case = tuple[int, int, int]
"""The numbers of a model, an OOD set and a rival."""


@dataclass(frozen=True, eq=False)
class _Compared:
    """The results that both steps read."""

    id_only: Mapping[int, Ref[IdOnlyBetas]]
    geometry: Mapping[int, Ref[GeometryTables]]
    accuracy: Mapping[int, Ref[Predictions]]
    metrics: Mapping[Case, Ref[MetricsTable]]

    def load_geometry(self, ctx: RunContext) -> "dict[str, pd.DataFrame]":
        """Each model's train geometry, with its val accuracy as one more metric."""
        import pandas as pd

        by_model = {}
        for number, model in self.id_only.items():
            geometry = ctx.load(self.geometry[number]).geometry
            accuracy = ctx.load(self.accuracy[number]).accuracy if number in self.accuracy else np.nan
            row = pd.DataFrame([("none", "accuracy", accuracy)], columns=geometry.columns)
            by_model[model.key] = pd.concat([geometry, row])
        return by_model

    def load_metrics(self, ctx: RunContext) -> "pd.DataFrame":
        import pandas as pd

        tables = []
        for (model, dataset, rival), ref in self.metrics.items():
            rows = ctx.load(ref).metrics
            detector = rows["detector"].fillna(f"rival {rival}")
            tables.append(
                rows.assign(model=self.id_only[model].key, dataset=dataset, source=ref.key, detector=detector)
            )
        empty = pd.DataFrame(columns=["model", "dataset", "source", "detector", "beta", *OOD_METRICS])
        metrics = pd.concat(tables or [empty], ignore_index=True)
        return metrics.assign(row=np.arange(len(metrics)))


class Advice(TypedDict):
    """A recommendation. A rival has no `detector` or `beta` here, and is known by its `sources`."""

    model: str
    detector: str | None
    beta: float | None
    sources: Sequence[str]
    in_sample: NotRequired[float]
    fpr: NotRequired[float]
    interval: NotRequired[Sequence[float]]


class Selected(Output):
    no_regression: str | None
    """Why the regression was skipped."""
    regressors: Mapping[str, JsonObject]
    recommendation: Advice
    choices: "pd.DataFrame | None" = table(default=None)
    gains: "pd.DataFrame | None" = table(default=None)
    regression: "pd.DataFrame | None" = table(default=None)


class Selection(_Compared, Step[Selected], name="selection"):
    """Find every selector's betas with their gains, fit the regression, and recommend a detector."""

    crosses_models = True

    metric: str
    bootstrap: Mapping[Case, Ref[Replicates]]

    def run(self, ctx: RunContext) -> Selected:
        import pandas as pd

        from farfield.detectors import recommendation, selectors
        from farfield.detectors.regression import as_predictors
        from farfield.evaluation.bootstrap import BOOTSTRAPPED

        metric, metrics = self.metric, self.load_metrics(ctx)
        described = pd.DataFrame(
            {key: as_predictors(rows) for key, rows in self.load_geometry(ctx).items()}
        ).T
        no_regression = selectors.why_no_regression(metrics)
        if not len(metrics):
            model = recommendation.most_accurate(described.rename_axis("model").reset_index())
            advice = Advice(model=model, detector="md", beta=1.0, sources=[])
            return Selected(no_regression=no_regression, regressors={}, recommendation=advice)

        replicates = np.concatenate([ctx.load(ref).replicates for ref in self.bootstrap.values()])
        replicates = replicates[:, BOOTSTRAPPED.index(metric)]
        predictors = described.drop(columns="accuracy")
        id_only = {ref.key: ctx.load(ref).by_detector for ref in self.id_only.values()}
        chosen = selectors.choose_betas(metrics, predictors, id_only, metric)
        regressors = {}
        if not no_regression:
            betas = sorted(metrics["beta"].dropna().unique().tolist())
            for detector, targets in selectors.beta_targets(metrics, metric).groupby("detector"):
                regressors[str(detector)] = vars(
                    selectors.fit_regressor(targets, predictors, betas, by="model")
                )
        choices, gains = _gains_over_beta_one(chosen, metrics, replicates, metric)
        return Selected(
            no_regression=no_regression,
            regressors=regressors,
            recommendation=_recommend(recommendation.comparable(metrics), replicates, metric),
            choices=choices,
            gains=gains,
            regression=selectors.regression_quality(chosen, metric),
        )


def _gains_over_beta_one(
    chosen: "pd.DataFrame", metrics: "pd.DataFrame", replicates: Array, metric: str
) -> "tuple[pd.DataFrame, pd.DataFrame]":
    """Each choice's gain in FPR with its paired interval: on each OOD set, and as a mean over the sets."""
    import pandas as pd

    from farfield.evaluation.bootstrap import interval

    case = ["model", "dataset", "detector"]
    baseline = chosen[case].merge(metrics[metrics["beta"] == 1], how="left", on=case)
    fpr = chosen[metric].to_numpy()
    gain = baseline[metric].to_numpy() - fpr
    paired = replicates[baseline["row"]] - replicates[chosen["row"]]
    by_set = chosen[["source", "detector", "beta", "selector"]].assign(gain=gain)
    by_set[["gain_low", "gain_high"]] = np.array([interval(values) for values in paired])
    names, overall = ["model", "detector", "selector"], []
    for _, group in chosen.groupby(names, sort=False):
        rows = chosen.index.get_indexer(group.index)
        overall.append(
            (*group[names].iloc[0], fpr[rows].mean(), gain[rows].mean(), *interval(paired[rows].mean(0)))
        )
    return by_set, pd.DataFrame(overall, columns=[*names, metric, "gain", "gain_low", "gain_high"])


def _recommend(metrics: "pd.DataFrame", replicates: Array, metric: str) -> Advice:
    from farfield.detectors import recommendation
    from farfield.evaluation.bootstrap import interval

    best = recommendation.lowest_mean_fpr(metrics, metric)
    quoted = recommendation.held_out_rows(metrics, metric) if len(best) > 1 else best
    beta = best["beta"].iloc[0]
    return Advice(
        model=best["model"].iloc[0],
        detector=None if np.isnan(beta) else best["detector"].iloc[0],
        beta=None if np.isnan(beta) else float(beta),
        sources=best["source"].tolist(),
        in_sample=float(best[metric].mean()),
        fpr=float(quoted[metric].mean()),
        interval=interval(replicates[quoted["row"]].mean(0)),
    )


class Correlations(Output):
    correlations: "pd.DataFrame" = table()


class Correlation(_Compared, Step[Correlations], name="correlation"):
    """Spearman's rho, across models, of each metric with each variant's mean FPR at beta = 0."""

    crosses_models = True

    metric: str

    def run(self, ctx: RunContext) -> Correlations:
        import pandas as pd
        from scipy import stats

        from farfield.detectors.recommendation import comparable

        metrics = comparable(self.load_metrics(ctx))
        fpr = metrics[metrics["beta"] == 0].pivot_table(self.metric, "model", "detector")
        geometry = pd.concat(self.load_geometry(ctx), names=["model", "row"]).reset_index(level="model")
        geometry = geometry[~geometry["metric"].isin(["lid_rows", "lid_queries"])]
        rows = []
        for (matrix, name), part in geometry.groupby(["matrix", "metric"], sort=False):
            values = part.set_index("model")["value"]
            if name == "lid_slope":  # it is negative, and nearer zero is better
                values = -values
            for detector in fpr:
                pairs = pd.concat([values, fpr[detector]], axis=1).dropna().to_numpy()
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", stats.ConstantInputWarning)
                    rho, p = stats.spearmanr(pairs) if len(pairs) >= 3 else (np.nan, np.nan)
                rows.append((detector, matrix, name, rho, p, len(pairs)))
        columns = ["detector", "matrix", "metric", "spearman", "p", "n"]
        return Correlations(correlations=pd.DataFrame(rows, columns=columns))


@dataclass
class _ModelResults:
    """What is compared of one model. Metrics go by OOD set and rival, with "" for the Mahalanobis family."""

    id_only: Ref[IdOnlyBetas]
    geometry: Ref[GeometryTables]
    accuracy: Ref[Predictions] | None
    measured: dict[tuple[str, str], tuple[Ref[MetricsTable], Ref[Replicates]]] = field(default_factory=dict)


def add_comparisons(graph: Graph, inputs: StudyInputs, available: Collection[str]) -> None:
    """Add the cross-model steps, over the models whose results are among the `available` keys."""
    if not (models := _finished_models(graph, inputs, available)):
        return

    def keys(dataset: str, rival: str) -> list[str]:
        return [pair[0].key if (pair := model.measured.get((dataset, rival))) else "" for model in models]

    measured = {case for model in models for case in model.measured}
    datasets = sorted({dataset for dataset, _ in measured}, key=lambda name: keys(name, ""))
    rivals = sorted(
        {rival for _, rival in measured if rival}, key=lambda name: [keys(d, name) for d in datasets]
    )
    cases = {
        (m, d, r): model.measured[dataset, rival]
        for m, model in enumerate(models)
        for d, dataset in enumerate(datasets)
        for r, rival in enumerate(["", *rivals])
        if (dataset, rival) in model.measured
    }
    metric = inputs.study.metric
    id_only = {m: model.id_only for m, model in enumerate(models)}
    geometry = {m: model.geometry for m, model in enumerate(models)}
    accuracy = {m: model.accuracy for m, model in enumerate(models) if model.accuracy}
    metrics = {case: pair[0] for case, pair in cases.items()}
    bootstrap = {case: pair[1] for case, pair in cases.items()}
    graph.add(Selection(id_only, geometry, accuracy, metrics, metric=metric, bootstrap=bootstrap))
    if datasets and len(models) >= 3:
        graph.add(Correlation(id_only, geometry, accuracy, metrics, metric=metric))


def _finished_models(graph: Graph, inputs: StudyInputs, available: Collection[str]) -> list[_ModelResults]:
    """The distinct models that are complete. Plug-ins are never recommended, so they are left out."""
    geometry = {job.model: job.step.ref for job in graph.jobs_of(Geometry) if job.dataset == TRAIN}
    accuracy = {job.model: job.step.ref for job in graph.jobs_of(Accuracy) if job.dataset == VAL}
    models = {
        job.model: _ModelResults(job.step.ref, geometry[job.model], accuracy.get(job.model))
        for job in graph.jobs_of(IdOnly)
    }
    for job, bootstrap in zip(graph.jobs_of(Metrics), graph.jobs_of(Bootstrap), strict=True):
        if job.part not in inputs.plugins:
            models[job.model].measured[job.dataset or "", job.part or ""] = job.step.ref, bootstrap.step.ref
    # Two names for the same embeddings are one model, or the regression would test on its training rows.
    distinct: dict[str, _ModelResults] = {}
    for model in models.values():
        refs = [
            model.id_only,
            model.geometry,
            model.accuracy,
            *(ref for pair in model.measured.values() for ref in pair),
        ]
        if all(ref.key in available for ref in refs if ref):
            same = distinct.setdefault(model.id_only.key, model)
            same.measured |= model.measured
            same.accuracy = model.accuracy or same.accuracy
    return [distinct[key] for key in sorted(distinct)]
