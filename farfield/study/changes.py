"""Noticing that a study file has changed since its last run, or differs from another."""

from farfield.study.loading import NOT_RESULTS
from farfield.study.schema import Study
from farfield.study.summary import StudySummary


def differing_keys(study: Study, other: Study) -> list[str]:
    """Return the keys in which two studies ask for different results, with their paths made absolute."""
    ours, theirs = (item.model_dump(exclude=set(NOT_RESULTS)) for item in (study, other))
    return [key for key in ours if ours[key] != theirs[key]]


def changed_keys(study: Study, summary: StudySummary) -> list[str]:
    """The keys of the study that differ from what the run read. Comments and layout do not count."""
    if study.definition and summary.definition:
        keys = {**summary.definition, **study.definition}
        return [key for key in keys if study.definition.get(key) != summary.definition.get(key)]
    # A study given as a mapping, or run by release 0.1.0, can be compared only by what its summary holds.
    ood = {*study.ood, *(name for model in study.models if model.embeddings for name in model.embeddings.ood)}
    pairs = {
        "models": ([model.name for model in study.models], list(summary.models)),
        "ood": (ood, set(summary.datasets_with_role("ood", "tune"))),
        "detectors": ({entry.name for entry in study.rivals}, set(summary.detectors) - {"fused"}),
        "betas": (study.betas, list(summary.betas)),
        "metric": (study.metric, summary.metric),
        "shrinkage": (study.shrinkage, summary.shrinkage),
        "cut": (study.cut, summary.cut),
        "whiten_first": (study.whiten_first, summary.whiten_first),
    }
    return [key for key, (now, then) in pairs.items() if now != then]
