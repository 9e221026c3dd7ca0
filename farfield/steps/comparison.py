"""The steps that compare models.

Display names must stay out of keys, so these steps number the models, OOD sets and rivals, in an order that
the keys decide. Rival 0 is the Mahalanobis family. In their outputs a model is known by the key of its
`id_only` step, and a row of metrics by `source`, the key of the step that measured it.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NotRequired, TypedDict

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import JsonObject
from farfield._utils.names import OOD_METRICS
from farfield.steps.core.base import Ref, RunContext, Step
from farfield.steps.core.outputs import Output, table
from farfield.steps.geometry import GeometryTables
from farfield.steps.metrics import IdOnlyBetas, MetricsTable, Replicates
from farfield.steps.safety import Predictions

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
        from farfield.evaluation.bootstrap import BOOTSTRAPPED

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


class Correlations(Output):
    correlations: "pd.DataFrame" = table()


class Correlation(Compared, Step[Correlations], name="correlation"):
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
