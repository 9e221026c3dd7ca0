"""`farfield demo`: a study, an export and an alarm, on small real images."""

import logging
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from farfield.cli.arguments import NoPictures, Verbose
from farfield.cli.printing import print_rows, say


def demo(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Where to put it.")] = Path("farfield-demo"),
    no_pictures: NoPictures = False,
    verbose: Verbose = False,
) -> None:
    """Compare detectors on handwritten digits, export one, and watch it raise an alarm."""
    from farfield.cli.demo_study import write_demo

    if not verbose:
        logging.getLogger("farfield").setLevel(logging.WARNING)  # a terminal still gets its progress bars
    say(
        "A model knows the handwritten digits 0 to 5. Any other image is out of distribution (OOD), and a "
        "detector should flag it.",
        prose=True,
    )
    study = write_demo(folder)
    _compare(study, verbose=verbose)
    _export(study)
    _watch(study, pictures=not no_pictures, verbose=verbose)
    _report(study, pictures=not no_pictures)


def _compare(study: Path, *, verbose: bool) -> None:
    from farfield import open_store, run
    from farfield.query.formats import cells
    from farfield.query.summary import headline_table

    _heading("1. Compare detectors", "run", study)
    run(study, engine="local", verbose=verbose)
    results = open_store(study)
    say("The share of OOD images that get through, when 95% of known digits do. Lower is better.", prose=True)
    columns = {"md, beta 0": "plain Mahalanobis", "md, beta 1": "at unit length", "fused": "fused"}
    table = headline_table(results).filter(["model", *columns]).rename(columns=columns)
    print_rows(cells(table))


def _export(study: Path) -> None:
    from farfield import export, open_store

    _heading("2. Export the one that it recommends", "export", study, "-o", study.parent / "detector")
    say(export(open_store(study), study.parent / "detector").describe(), prose=True)


def _watch(study: Path, *, pictures: bool, verbose: bool) -> None:
    from farfield import monitor

    detector, batches, store = (study.parent / name for name in ("detector", "data/incoming", "store"))
    _heading("3. Watch new images", "monitor", detector, batches, "--store", store)
    say("Monday's are all known digits. About a third of Tuesday's are 6 to 9.", prose=True)
    page = study.parent / "monitor.html"
    result = monitor(detector, batches, store, page=page, study=study, pictures=pictures, verbose=verbose)
    print_rows([row[:4] for row in result.rows])


def _report(study: Path, *, pictures: bool) -> None:
    from farfield import open_store
    from farfield.report import write_report

    write_report(open_store(study), study.parent / "report.html", pictures=pictures)
    say("\nOpen in a browser", "bold")
    say(f"  {study.parent / 'report.html'}   the study")
    say(f"  {study.parent / 'monitor.html'}  the batches, and their most unusual images")
    say("\nTry next", "bold")
    say("  " + _command("score", study.parent / "detector", study.parent / "data/flower"))
    say("  " + _command("results", study, "--table", "leaderboard"))
    say("  " + _command("init", "YOUR_CLASS_FOLDERS"))


def _heading(title: str, *arguments: str | Path) -> None:
    say(f"\n{title}", "bold")
    say(f"$ {_command(*arguments)}", "dim")


def _command(*arguments: str | Path) -> str:
    return shlex.join(["farfield", *map(str, arguments)])
