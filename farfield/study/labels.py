"""Checking a set's labels against those of its train set."""

from collections.abc import Iterator, Mapping

from farfield._utils.arrays import Array
from farfield._utils.names import TRAIN
from farfield.errors import InputError, abbreviate, pluralise
from farfield.features.data.listing import Labels
from farfield.study.summary import Role


def check_labels(name: str, role: Role, labels: Labels, train: Labels, paths: Array | None = None) -> None:
    """Raise if a sample lacks the class that it needs, or has one that train lacks."""
    unlabelled = labels.codes < 0
    if unlabelled.any() and (labels.names or role not in ("train", "val", "calibration")):
        row = int(unlabelled.argmax())
        raise InputError(
            f"{name} has {pluralise(int(unlabelled.sum()), 'sample')} without a class, such as "
            f"{f'row {row}' if paths is None else paths[row]}. Give each a class"
            + (", or set `labelled: false`." if labels.names else ".")
        )
    unknown = sorted(set(labels.names) - set(train.names))
    if unknown and (train.names or role not in ("val", "calibration")):
        hint = "Labels line up by name." + " Keep the shared ones with `classes:`." * (paths is not None)
        if paths is not None and all(map(str.isdigit, unknown)) != all(map(str.isdigit, train.names)):
            hint = "Give the integers their names with `class_names:` or `label_space: imagenet-1k`."
        raise InputError(
            f"{name} has {pluralise(len(unknown), 'class')} that train lacks: "
            f"{abbreviate([repr(label) for label in unknown])}. {hint}"
        )


def one_class_notes(labels: Mapping[str, Labels]) -> Iterator[str]:
    """What follows from a train set without classes, given the labels of it and of its ID sets."""
    if len(labels[TRAIN].names) > 1:
        return
    note = "train has no classes, so `md` and `mmd` are the same and `rmd` is left out."
    if labelled := next((name for name, other in labels.items() if len(other.names) > 1), None):
        note += (
            f" Yet {labelled} has {len(labels[labelled].names):,} classes: if train has labels too, "
            "they were not "
            "read, and every detector is worse than it should be. Name them with `labels:` or "
            "`label_column:`."
        )
    yield note
