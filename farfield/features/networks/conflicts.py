"""Where a study contradicts a network's files, and the stored records that missed it. No torch here."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from farfield.features.networks.options import Feature
from farfield.features.networks.sources import NetworkIdentity, Source, TransformersSource

ADAPTER_FILE = "adapter_config.json"
ADAPTER_TENSOR = re.compile(r"\blora_")
MERGE_ADAPTER = "Merge it into the network, as with peft's `merge_and_unload()`, and save that on its own."

_PROCESSOR_STEPS = {
    "mean": ("do_normalize",),
    "std": ("do_normalize",),
    "input_size": ("do_resize", "do_center_crop"),
}
_NOTES_OF_FAULTS = {
    "the checkpoint was trained": "the checkpoint's training settings were not used",
    "is taken as the channels": "the layer's channel axis was assumed",
}


def unapplied_options(changes: Mapping[str, Any], settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield a message for each of the study's `changes` whose step a transformers processor leaves out."""
    for name, steps in _PROCESSOR_STEPS.items():
        if name in changes and not any(settings.get(step) for step in steps):
            cause = "is timm's" if "data_config" in settings else f"does not set `{steps[0]}`"
            yield (
                f"`{name}:` has no effect, since the model's image processor {cause}. Remove it, or change "
                "the saved processor."
            )


def unused_adapters(notes: Sequence[str]) -> Iterator[str]:
    """Yield a message for each of a network's notes that lists an adapter's tensors as left out."""
    return (f"{note} They are an adapter. {MERGE_ADAPTER}" for note in notes if ADAPTER_TENSOR.search(note))


def missed_fault(
    source: Source, identity: NetworkIdentity, feature: Feature, embedding: str, notes: Sequence[str]
) -> str | None:
    """Say what is wrong with a stored record of `source`, if the checks would now refuse or correct it.

    `feature` is the one that the study asks for, and the other arguments are the record's.
    """
    is_hf = isinstance(source, TransformersSource)
    if any(unused_adapters(notes)) or (is_hf and Path(source.name, ADAPTER_FILE).is_file()):
        return "the network's adapter was not used"
    if is_hf and any(unapplied_options(source.preprocessing, identity.preprocessing)):
        return "its processor did not apply the study's preprocessing"
    if identity.architecture == "cvt" and feature == Feature() and embedding.startswith("the mean"):
        return "its embedding was not its class token"
    if feature.pool in ("max", "token") and embedding.startswith("the output of"):
        return "`pool` had no effect on its layer"
    return next((fault for text, fault in _NOTES_OF_FAULTS.items() if text in " ".join(notes)), None)
