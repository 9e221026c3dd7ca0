"""The commands that make and use an exported detector."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from farfield.cli.arguments import AsJson, Device, RunId, StudyName, StudyOrStore
from farfield.cli.printing import print_json, print_rows, say
from farfield.errors import InputError, abbreviate


def export(
    source: StudyOrStore,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="A new folder.")] = Path("detector"),
    model: Annotated[
        str | None, Option(metavar="NAME", help="What is left out is chosen as for the recommendation.")
    ] = None,
    detector: Annotated[str | None, Option(metavar="NAME", help="md, rmd, mmd or a rival.")] = None,
    beta: Annotated[float | None, Option(help="One of the study's betas.")] = None,
    accept: Annotated[float, Option(help="The share of in-distribution images to accept.")] = 0.95,
    confidence: Annotated[
        float | None, Option(help="Accept that share with this confidence, such as 0.95, not on average.")
    ] = None,
    weights: Annotated[bool, Option("--weights", help="Include the backbone's weights.")] = False,
    study: StudyName = None,
    run: RunId = None,
) -> None:
    """Write a fitted detector with its threshold, for `farfield score`."""
    from farfield.deploy import export as export_detector
    from farfield.query import open_store

    written = export_detector(
        open_store(source, study, run),
        output,
        model=model,
        detector=detector,
        beta=beta,
        accept=accept,
        weights=weights,
        confidence=confidence,
    )
    say(f"Wrote {output}: {written.describe()}")


def score(
    detector: Annotated[
        Path, Argument(metavar="DIR", help="What `farfield export` wrote.", show_default=False)
    ],
    images: Annotated[
        list[Path], Argument(metavar="IMAGES...", help="Image files, or folders of them.", show_default=False)
    ],
    checkpoint: Annotated[
        Path | None, Option(metavar="FILE", help="Where the backbone's checkpoint now lies.")
    ] = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Say of each image whether it is out of distribution."""
    from farfield.deploy import load_detector
    from farfield.features.datasets.listing import is_image
    from farfield.features.datasets.trees import walk

    if missing := [path for path in images if not path.exists()]:
        raise InputError(f"{abbreviate(missing)} does not exist.")
    files = [
        file
        for path in images
        for file in (
            [path / name for name in sorted(filter(is_image, walk(str(path))))] if path.is_dir() else [path]
        )
    ]
    if not files:
        raise InputError(f"There are no images in {abbreviate(images)}.")
    verdicts = load_detector(detector, checkpoint=checkpoint, device=device).score(files)
    if as_json:
        print_json([vars(verdict) for verdict in verdicts])
        return
    rows = [
        (
            v.path or "",
            "OOD" if v.is_ood else "in",
            f"{v.score:.5g}",
            f"{v.p_value:.3f}",
            v.nearest_class or "",
        )
        for v in verdicts
    ]
    print_rows([("path", "verdict", "score", "p-value", "nearest class"), *rows])
