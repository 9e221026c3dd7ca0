"""The commands that help to write a study."""

import logging
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from farfield.cli.arguments import Models
from farfield.cli.printing import print_json, say
from farfield.errors import InputError

_RESNET = "resnet18.a1_in1k"
_DINO_NAME, _DINO = "dinov2-small", "facebook/dinov2-small"
log = logging.getLogger(__name__)


def init(
    folder: Annotated[
        str | None,
        Argument(
            metavar="[TRAIN]",
            help="Class folders or another data set; or a folder with train/, val/ and ood/ in it.",
        ),
    ] = None,
    val: Annotated[
        str | None, Option(metavar="PATH", help="Without it, a quarter of train is held out.")
    ] = None,
    ood: Annotated[
        list[str] | None, Option(metavar="[NAME=]PATH", help="An OOD set. May be repeated.")
    ] = None,
    model: Models = None,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE")] = Path("study.yaml"),
) -> None:
    """Write a commented study for your own images."""
    from farfield.features.networks.description import describe_unresolved
    from farfield.features.networks.options import Feature
    from farfield.features.networks.sources import TransformersSource
    from farfield.study.template import scalar, study_text
    from farfield.writing import Destination, input_paths
    from farfield.writing.kinds import STUDY

    if not (train := folder):
        raise InputError("Say where your images are, as in `farfield init photos/`.")
    sets = dict(map(_named, ood or ()))
    if len(sets) < len(ood or ()):
        raise InputError("Two OOD sets would have the same name. Name them, as in --ood birds=PATH.")
    if (whole := Path(train)).joinpath("train").is_dir() and (
        found := [n for n in ("val", "valid", "validation", "test") if (whole / n).is_dir()]
    ):
        train, val = str(whole / "train"), val or str(whole / found[0])
        sets = sets or ({"ood": str(whole / "ood")} if (whole / "ood").is_dir() else {})
    if output.exists():
        raise InputError(f"{output} exists already. Edit it, or choose another name with --output.")
    destination = Destination(output, STUDY, input_paths(train, val, *sets.values()))
    train_classes: Sequence[str] = ()
    for name, path in {"train": train, "val": val, **sets}.items():
        if path and not path.startswith("torchvision:"):
            classes = _show_dataset(name, path, is_ood=name in sets)
            if name == "train":
                train_classes = classes
    names = model or [_RESNET]
    models = [f"{{name: {scalar(name)}, timm: {scalar(name)}, fuse: true}}" for name in names]
    if not model:
        models.append(f"{{name: {_DINO_NAME}, hf: {_DINO}, fuse: true}}")
    destination.write_bytes(study_text(output, train, val, sets, models).encode())
    for name in names:
        _show_model(name, train_classes)
    if not model:
        say(describe_unresolved(TransformersSource(_DINO), Feature()).text(_DINO_NAME))
    study = shlex.quote(str(output))
    say(f"Wrote {output}. To check the data first: farfield audit {study} -o audit.html")
    say(f"Next: farfield run {study}")


def _show_dataset(name: str, path: str, *, is_ood: bool) -> Sequence[str]:
    """Print how a set is read, and return its classes."""
    from farfield.study.entries import describe_dataset

    reading, notes, classes = describe_dataset(name, path, needs_labels=not is_ood)
    say(reading.text())
    for note in notes:
        log.warning("%s: %s", name, note)
    return classes


def _show_model(name: str, train_classes: Sequence[str]) -> None:
    from farfield.features.networks.from_timm import preview

    try:
        say(preview(name, train_classes).text(name))
    except InputError as error:
        log.warning("%s Mend that in the study.", error)


def _named(given: str) -> tuple[str, str]:
    name, equals, path = given.partition("=")
    if equals and not Path(given).exists():
        return name, path
    name = (
        re.sub(r"\.\w+(\.\w+)?$", "", Path(given).name)
        if Path(given).is_file()
        else Path(given).absolute().name
    )
    return f"ood-{name}" if name in ("train", "val", "calibration") else name, given


def schema() -> None:
    """Print the JSON schema of study files, for editors."""
    from farfield.study import Study

    print_json(Study.model_json_schema())
