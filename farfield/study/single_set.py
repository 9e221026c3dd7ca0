"""One data set and one model, as `embed` takes them without a study file."""

import json
import os
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from farfield._utils.names import TRAIN
from farfield._utils.options import Location, Options
from farfield.errors import InputError
from farfield.features.datasets.contents import content_notes
from farfield.features.datasets.formats import read_dataset
from farfield.features.datasets.listing import Listing
from farfield.features.datasets.options import Dataset
from farfield.storage.ordering import begin_reading
from farfield.storage.store import Store
from farfield.study import yaml_text
from farfield.study.image_sets import ImageSet
from farfield.study.inputs import StudyInputs, identify
from farfield.study.loading import load_study, validate
from farfield.study.models import Model
from farfield.study.summary import DatasetInfo

Entry = str | os.PathLike[str] | Mapping[str, Any]
"""A data set or a model as a study gives it: in short, as a mapping, or as that mapping's YAML."""


class SingleSet(Options):
    data: Dataset
    model: Model
    store: Location

    @property
    def path(self) -> str:
        return self.data.path or ""

    @property
    def name(self) -> str:
        """What to call the set. A model that is to be trained learns from it, as from a study's train set."""
        return TRAIN if self.model.training else PurePosixPath(self.path).name or self.path

    @property
    def model_text(self) -> str:
        """The one spelling of the model, which `embed` accepts again."""
        fields = self.model.model_dump(mode="json", exclude={"name"}, exclude_defaults=True)
        if fields.keys() == {"timm"}:
            return str(self.model.timm)
        return f"hf:{self.model.hf}" if fields.keys() == {"hf"} else json.dumps(fields, sort_keys=True)


def load_single_set(
    data: Entry, model: Entry, store: str | os.PathLike[str], on_error: str | None = None
) -> SingleSet:
    """Check the arguments of `embed`. It touches no data."""
    fields = {"data": data_fields(data, on_error), "model": _model_fields(model), "store": store}
    single = validate(SingleSet, fields, "embed")
    if single.model.embeddings:
        raise InputError("`embed` needs a network, and a model with `embeddings:` has none.")
    if not single.path or single.data.hold_out:
        raise InputError("The data set needs a `path`, and no `hold_out`, which splits a study's train set.")
    return single


def data_fields(data: Entry, on_error: str | None = None) -> dict[str, Any]:
    """The fields of a data set, however it was given."""
    if isinstance(data, str) and data.startswith("{") and not os.path.lexists(data):
        data = yaml_text.parse(data, "The data set")[0]
    fields = dict(data) if isinstance(data, Mapping) else {"path": data}
    return {**fields, "on_error": on_error} if on_error else fields


def _model_fields(model: Entry) -> object:
    if isinstance(model, str) and (model.startswith("{") or ": " in model):
        model = yaml_text.parse(model, "The model")[0]
    elif isinstance(model, str) and model.startswith("hf:"):
        model = {"hf": model.removeprefix("hf:")}
    if isinstance(model, Mapping):
        return {"name": model.get("timm") or model.get("hf") or model.get("factory") or "model", **model}
    return model


def scan_single_set(single: SingleSet) -> StudyInputs:
    """Index the set and identify the network, as the inputs of a study that has nothing else."""
    study = load_study(
        {"store": single.store, "models": [single.model], "train": single.data, "val": single.data}
    )
    read_at = begin_reading(Store(study.store), study.name)
    network = identify(single.model, study)
    listing = read_dataset(single.data, download=True) if single.model.training else _read(single.data)
    if single.model.training and (len(listing.classes.names) < 2 or (listing.classes.codes < 0).any()):
        raise InputError(
            f"To train on {single.path}, each image needs a class, and there must be at least two."
        )
    info = DatasetInfo("train", listing.exif_rotation, pixel_range=listing.pixel_range)
    image_set = ImageSet(info, listing, single.data.on_error == "skip")
    notes = [*listing.account.notes, *content_notes(listing, labels_are_used=True)]
    return StudyInputs(
        study=study,
        read_at=read_at,
        images={single.name: image_set},
        embeddings={},
        networks={single.model.name: network},
        head_classes={},
        plugins={},
        faults={},
        notes=tuple(f"{single.name}: {note}" for note in notes),
    )


def _read(options: Dataset) -> Listing:
    """Read a set whose labels are welcome but not needed. Labels that a study would refuse are left out."""
    try:
        return read_dataset(options, download=True)
    except InputError as refusal:
        listing = read_dataset(options, download=True, needs_labels=False)  # raises any other fault again
        account = listing.account.assuming(f"Its labels are left out. {refusal}")
        return listing.replace(labels=np.full(len(listing), None), account=account)
