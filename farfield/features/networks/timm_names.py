"""Checking the name of a timm model. Both `sources` and `from_timm` do, and the latter imports the former."""

import timm

from farfield.errors import InputError, suggestion
from farfield.features.networks.options import HUB_PREFIXES


def canonical_name(name: str, *, pretrained: bool) -> str:
    """Return the current name of a timm model, or raise `InputError` with a suggestion."""
    if name.startswith(HUB_PREFIXES):
        return name
    name = timm.models.get_deprecated_models().get(name, name)
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        known = timm.list_pretrained() if tag else timm.list_models()
        raise InputError(f"timm has no model {name!r}. {suggestion(name, known)}")
    if (tag or pretrained) and not timm.is_model_pretrained(name):
        tags = timm.list_pretrained(f"{architecture}.*")
        hint = suggestion(name, tags) if tags else "Give a `checkpoint:`."
        raise InputError(f"timm has no pretrained weights named {name!r}. {hint}")
    return name
