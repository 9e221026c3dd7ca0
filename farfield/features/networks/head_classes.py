"""Lining a head's logits up with the train classes. This module does not import torch."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from farfield.errors import abbreviate, pluralise

_MOST_CLASSES_SPELT_OUT = 12
_IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class HeadMatch:
    """The logit of each train class, or None if some class has none."""

    columns: list[int] | None
    description: str
    is_surprising: bool = False
    """Whether the head may well have been meant for these classes, so that a note is due."""


def match_head(count: int, logit_classes: Sequence[str], train_classes: Sequence[str]) -> HeadMatch:
    """Match by name. `logit_classes` names each of the `count` logits, or is empty if nothing does."""
    logits = pluralise(count, "logit")
    column = {name: index for index, name in enumerate(logit_classes)}
    missing = [name for name in train_classes if name not in column]
    if not missing:
        columns = [column[name] for name in train_classes]
        uses = Counter(logit_classes)
        if repeated := [name for name in train_classes if uses[name] > 1]:
            description = f"{logits}. Of those that share a name, the last is used: {abbreviate(repeated, 3)}"
            return HeadMatch(columns, description, is_surprising=True)
        share = "all" if count == len(columns) else f"{len(columns):,}"
        return HeadMatch(columns, f"{logits}, {share} of them train classes")
    if len(missing) < len(train_classes):
        return HeadMatch(
            None,
            f"not used, since its {logits} lack {len(missing):,} of the {len(train_classes):,} train "
            "classes: "
            f"{abbreviate(missing, 3)}. Rename those, leave them out with `classes:`, or set "
            "`linear_probe: true`",
            is_surprising=True,
        )
    if logit_classes:
        description = f"not used, since its {logits} name other classes: {abbreviate(logit_classes, 3)}"
    else:
        description = f"not used, since nothing names the classes of its {logits}"
    if count != len(train_classes):
        return HeadMatch(None, description + ("" if logit_classes else ". `head_classes:` does"))
    return HeadMatch(None, f"{description}. Train has as many: {_advice(train_classes)}", is_surprising=True)


def _advice(train_classes: Sequence[str]) -> str:
    if len(train_classes) <= _MOST_CLASSES_SPELT_OUT:
        listed = json.dumps(list(train_classes), ensure_ascii=False)
        return f"if the logits are in this order, add `head_classes: {listed}`"
    advice = "list them in the order of the logits, in a file given as `head_classes:`"
    if len(train_classes) == _IMAGENET_CLASSES:
        return f"{advice}, or for ImageNet set `label_space: imagenet-1k`"
    return advice
