"""`farfield demo`: an audit, an export, an alarm, a review and a better detector, on small real images."""

import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from farfield.cli.arguments import NoPictures, Verbose
from farfield.cli.printing import print_rows, say

if TYPE_CHECKING:
    import pandas as pd


def demo(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Where to put it.")] = Path("farfield-demo"),
    no_pictures: NoPictures = False,
    verbose: Verbose = False,
) -> None:
    """Audit handwritten digits, export a detector, explain its alarm, and improve it by a review."""
    from farfield.cli.demo_study import write_demo

    if not verbose:
        logging.getLogger("farfield").setLevel(logging.WARNING)  # a terminal still gets its progress bars
    say(
        "A model knows the handwritten digits 0 to 5. Any other image is out of distribution (OOD), and a "
        "detector should flag it.",
        prose=True,
    )
    study = write_demo(folder)
    _audit(study, pictures=not no_pictures, verbose=verbose)
    _compare(study, verbose=verbose)
    _export(study)
    _watch(study, pictures=not no_pictures, verbose=verbose)
    _review(study, _explain(study, pictures=not no_pictures), verbose=verbose)
    _report(study, pictures=not no_pictures)


def _audit(study: Path, *, pictures: bool, verbose: bool) -> None:
    from farfield.flows.audit import AuditOptions, run_audit
    from farfield.steps.core.workers import Compute

    page = study.parent / "audit.html"
    _heading("1. Audit the data", "audit", study, "-o", page)
    say("The demo has put 6 digits into the wrong folders, and 3 black frames into train.", prose=True)
    found = run_audit(AuditOptions(study, None, None, page, pictures, None), Compute(verbose=verbose))
    print_rows(found.count_cells())


def _compare(study: Path, *, verbose: bool) -> None:
    from farfield import open_store, run
    from farfield.query.formats import cells
    from farfield.query.summary import headline_table

    _heading("2. Compare detectors", "run", study)
    run(study, engine="local", verbose=verbose)
    results = open_store(study)
    say("The share of OOD images that get through, when 95% of known digits do. Lower is better.", prose=True)
    columns = {"md, beta 0": "plain Mahalanobis", "md, beta 1": "at unit length", "fused": "fused"}
    table = headline_table(results).filter(["model", *columns]).rename(columns=columns)
    print_rows(cells(table))


def _export(study: Path) -> None:
    from farfield import export, open_store

    _heading("3. Export the best", "export", study, "-o", study.parent / "detector")
    say(export(open_store(study), study.parent / "detector").describe(), prose=True)


def _watch(study: Path, *, pictures: bool, verbose: bool) -> None:
    from farfield import monitor

    detector, batches, store = (study.parent / name for name in ("detector", "data/incoming", "store"))
    _heading("4. Watch new images", "monitor", detector, batches, "--store", store)
    say("Monday's are all known digits. From Tuesday on, there are 9s too.", prose=True)
    page = study.parent / "monitor.html"
    result = monitor(detector, batches, store, page=page, study=study, pictures=pictures, verbose=verbose)
    print_rows([row[:4] for row in result.rows])


def _explain(study: Path, *, pictures: bool) -> "pd.DataFrame":
    from farfield import explain

    detector, batches, store = (study.parent / name for name in ("detector", "data/incoming", "store"))
    _heading("5. Explain the alarm", "explain", detector, batches, "--store", store)
    explanation = explain(detector, batches, store, page=study.parent / "explain.html", pictures=pictures)
    say(f"{explanation.headline}.", prose=True)
    return explanation.groups


def _review(study: Path, groups: "pd.DataFrame", *, verbose: bool) -> None:
    """Stand in for a person who marks ten images of the explanation, and compare the exports."""
    from farfield import export, run
    from farfield.cli.demo_study import NEW_DIGIT, write_reviews
    from farfield.monitoring.comparison import monitored_pairs
    from farfield.steps.core.workers import Compute

    old, new, batches = (study.parent / name for name in ("detector", "reviewed-detector", "data/incoming"))
    reviewed_study, marked = write_reviews(study, groups)
    _heading(
        "6. Review, and export a better detector",
        "score",
        new,
        batches,
        "--against",
        old,
        "--study",
        reviewed_study,
    )
    say(
        f"The demo marks {marked} images of the explanation by their true digits, and runs again.", prose=True
    )
    if not verbose:
        logging.getLogger("farfield").setLevel(logging.ERROR)  # the first run has given the same notes
    run(reviewed_study, engine="local", verbose=verbose)
    export(reviewed_study, new)
    exports = [(new, None), (old, None)]
    by_batch = monitored_pairs(exports, str(batches), reviewed_study, Compute(), name=None, trust_code=False)
    pairs = [pair for of_batch in by_batch.values() for pair in of_batch]
    rows = [["other images flagged", "before", "after"]]
    for title, is_new in (("9s", True), ("known digits", False)):
        own = [pair for pair in pairs if (Path(pair[0].path).parent.name == str(NEW_DIGIT)) == is_new]
        rows.append(
            [title, *(f"{sum(bool(pair[side].is_ood) for pair in own)} of {len(own)}" for side in (1, 0))]
        )
    print_rows(rows)


def _report(study: Path, *, pictures: bool) -> None:
    from farfield import open_store
    from farfield.report import write_report

    write_report(open_store(study), study.parent / "report.html", pictures=pictures)
    say("\nOpen in a browser", "bold")
    say(
        "  "
        + "  ".join(str(study.parent / f"{name}.html") for name in ("audit", "report", "monitor", "explain"))
    )
    say("\nTry next", "bold")
    say("  " + _command("score", study.parent / "detector", study.parent / "data/flower"))
    say("  " + _command("results", study, "--table", "leaderboard"))
    say("  " + _command("init", "YOUR_CLASS_FOLDERS"))


def _heading(title: str, *arguments: str | Path) -> None:
    say(f"\n{title}", "bold")
    say(f"$ {_command(*arguments)}", "dim")


def _command(*arguments: str | Path) -> str:
    return shlex.join(["farfield", *map(str, arguments)])
