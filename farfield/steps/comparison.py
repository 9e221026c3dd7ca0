"""The steps that compare models: choosing betas, correlating geometry with FPR, and the recommendation.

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
from farfield._utils.names import FEW_SHOT, OOD_METRICS, TRAIN, VAL
from farfield.steps.core.base import Ref, RunContext, Step
from farfield.steps.core.graph import Graph
from farfield.steps.core.outputs import Output, table
from farfield.steps.geometry import Geometry, GeometryTables
from farfield.steps.metrics import Bootstrap, IdOnly, IdOnlyBetas, Metrics, MetricsTable, Replicates
from farfield.steps.safety import Accuracy, Predictions
from farfield.study.inputs import StudyInputs

if TYPE_CHECKING:
    import pandas as pd

Case = tuple[int, int, int]
"""The numbers of a model, an OOD set and a rival."""


@dataclass(frozen=True, eq=False)
class Compared:
    """The results that the cross-model steps read."""

    id_only: Mapping[int, Ref[IdOnlyBetas]]
    geometry: Mapping[int, Ref[GeometryTables]]
    accuracy: Mapping[int, Ref[Predictions]]
    metrics: Mapping[Case, Ref[MetricsTable]]

    def load_geometry(self, ctx: RunContext) -> "dict[str, pd.DataFrame]":
        """Load each model's train geometry, with its val accuracy as one more metric."""
        import pandas as pd

        by_model = {}
        for number, model in self.id_only.items():
            geometry = ctx.load(self.geometry[number]).geometry
            accuracy = ctx.load(self.accuracy[number]).accuracy if number in self.accuracy else np.nan
            row = pd.DataFrame([("none", "accuracy", accuracy)], columns=geometry.columns)
            by_model[model.key] = pd.concat([geometry, row])
        return by_model

    def load_metrics(self, ctx: RunContext) -> "pd.DataFrame":
        """Load all metrics into one table, whose column `row` numbers its rows."""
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
    recommendation: Advice | None = None
    """Only in runs of release 0.1.0. It is now a step of its own."""
    choices: "pd.DataFrame | None" = table(default=None)
    gains: "pd.DataFrame | None" = table(default=None)
    regression: "pd.DataFrame | None" = table(default=None)


class Selection(Compared, Step[Selected], name="selection"):
    """Find every selector's betas with their gains, and fit the regression."""

    crosses_models = True

    metric: str
    bootstrap: Mapping[Case, Ref[Replicates]]

    def run(self, ctx: RunContext) -> Selected:
        import pandas as pd

        from farfield.detectors import selectors
        from farfield.detectors.regression import as_predictors
        from farfield.evaluation.ood import BOOTSTRAPPED

        metric, metrics = self.metric, self.load_metrics(ctx)
        described = pd.DataFrame(
            {key: as_predictors(rows) for key, rows in self.load_geometry(ctx).items()}
        ).T
        no_regression = selectors.why_no_regression(metrics)
        if not len(metrics):
            return Selected(no_regression=no_regression, regressors={})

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
            choices=choices,
            gains=gains,
            regression=selectors.regression_quality(chosen, metric),
        )


def _gains_over_beta_one(
    chosen: "pd.DataFrame", metrics: "pd.DataFrame", replicates: Array, metric: str
) -> "tuple[pd.DataFrame, pd.DataFrame]":
    """Tabulate each choice's gain in FPR with its paired interval: by OOD set, and as a mean over sets."""
    import pandas as pd

    from farfield.evaluation.ood import interval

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


class Correlations(Output):
    correlations: "pd.DataFrame" = table()


class Correlation(Compared, Step[Correlations], name="correlation"):
    """Compute Spearman's rho, across models, of each metric with each variant's mean FPR at beta = 0."""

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


class Recommended(Output):
    chosen: Advice | None = None
    """The choice, if there are OOD sets."""
    unproven: Advice | None = None
    """A beta with a lower mean FPR, which the evidence does not tell from the choice."""
    most_accurate: Sequence[str] | None = None
    """Without OOD sets: the models that tie for the highest accuracy."""


class Recommend(Compared, Step[Recommended], name="recommend"):
    """Choose the detector to use, and estimate its FPR on sets that had no part in the choice."""

    crosses_models = True

    metric: str
    bootstrap: Mapping[Case, Ref[Replicates]]
    few_shot: int = 0
    """The number of the rival that is `few_shot`, or 0 if there is none."""

    def run(self, ctx: RunContext) -> Recommended:
        from farfield.detectors.recommendation import comparable, recommend
        from farfield.evaluation.ood import BOOTSTRAPPED, interval

        metrics = comparable(self.load_metrics(ctx))
        if not len(metrics):
            accuracy = {
                ref.key: ctx.load(self.accuracy[number]).accuracy if number in self.accuracy else -1
                for number, ref in self.id_only.items()
            }
            return Recommended(
                most_accurate=[key for key in accuracy if accuracy[key] == max(accuracy.values())]
            )

        replicates = np.concatenate([ctx.load(ref).replicates for ref in self.bootstrap.values()])
        replicates = replicates[metrics["row"], BOOTSTRAPPED.index(self.metric)]
        choice = recommend(metrics, self.metric, replicates.__getitem__, f"rival {self.few_shot}")
        chosen = self._describe(metrics, choice.rows)
        chosen["fpr"] = float(metrics[self.metric].iloc[choice.held_out].mean())
        chosen["interval"] = interval(replicates[choice.held_out].mean(0))
        unproven = None if choice.unproven is None else self._describe(metrics, choice.unproven)
        return Recommended(chosen=chosen, unproven=unproven)

    def _describe(self, metrics: "pd.DataFrame", positions: Array) -> Advice:
        """Describe the candidate whose rows of `metrics` are at these positions."""
        rows = metrics.take(positions)
        model, detector, beta = rows[["model", "detector", "beta"]].iloc[0]
        return Advice(
            model=model,
            detector=None if np.isnan(beta) else detector,
            beta=None if np.isnan(beta) else float(beta),
            sources=rows["source"].tolist(),
            in_sample=float(rows[self.metric].mean()),
        )


@dataclass
class _ModelResults:
    """One model's inputs to the comparison across models.

    Metrics go by OOD set and rival, with "" for the Mahalanobis family.
    """

    id_only: Ref[IdOnlyBetas]
    geometry: Ref[GeometryTables]
    accuracy: Ref[Predictions] | None
    measured: dict[tuple[str, str], tuple[Ref[MetricsTable], Ref[Replicates]]] = field(default_factory=dict)


def add_comparisons(graph: Graph, inputs: StudyInputs, available: Collection[str]) -> None:
    """Add the cross-model steps, over the models whose results are among the `available` keys."""
    if not (models := _finished_models(graph, inputs, available)):
        return

    def keys(dataset: str, rival: str) -> list[str]:
        """List each model's key of these metrics, to order sets and rivals without using their names."""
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
    few_shot = rivals.index(FEW_SHOT) + 1 if inputs.study.few_shot and FEW_SHOT in rivals else 0
    graph.add(
        Recommend(id_only, geometry, accuracy, metrics, metric=metric, bootstrap=bootstrap, few_shot=few_shot)
    )
    if datasets and len(models) >= 3:
        graph.add(Correlation(id_only, geometry, accuracy, metrics, metric=metric))


def _finished_models(graph: Graph, inputs: StudyInputs, available: Collection[str]) -> list[_ModelResults]:
    """Collect the results of each distinct, finished model.

    Plug-ins are never recommended. Nor are trimmed detectors, which were chosen by these same results.
    """
    geometry = {job.model: job.step.ref for job in graph.jobs_of(Geometry) if job.dataset == TRAIN}
    accuracy = {job.model: job.step.ref for job in graph.jobs_of(Accuracy) if job.dataset == VAL}
    models = {
        job.model: _ModelResults(job.step.ref, geometry[job.model], accuracy.get(job.model))
        for job in graph.jobs_of(IdOnly)
    }
    for job, bootstrap in zip(graph.jobs_of(Metrics), graph.jobs_of(Bootstrap), strict=True):
        if job.part not in inputs.plugins and job.part not in graph.trimmed:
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
