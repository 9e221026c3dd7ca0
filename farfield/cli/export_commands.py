"""`farfield export`: a fitted detector with its threshold."""

from pathlib import Path
from typing import Annotated

from typer import Option

from farfield.cli.arguments import RunId, StudyName, StudyOrStore
from farfield.cli.printing import say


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
    onnx: Annotated[bool, Option("--onnx", help="Also write detector.onnx, which needs no torch.")] = False,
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
        onnx=onnx,
    )
    say(f"Wrote {output}: {written.describe()}")
