"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

StudyFile = Annotated[Path, Argument(metavar="STUDY", help="The study file.", show_default=False)]
StudyOrStore = Annotated[
    str, Argument(metavar="STUDY_OR_STORE", help="A study file, or a store.", show_default=False)
]
StudyName = Annotated[
    str | None, Option("--study", metavar="NAME", help="Which study, if the store has several.")
]
RunId = Annotated[
    str | None, Option("--run", metavar="ID", help="An earlier run. `results --table runs` lists them.")
]
Models = Annotated[
    list[str] | None, Option("--model", metavar="NAME", help="Only this model. May be repeated.")
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="A Dask scheduler, in place of a local cluster.")
]
WorkerCount = Annotated[
    int | None, Option(min=1, help="Local worker processes. The default is one for each core.")
]
Device = Annotated[str, Option(metavar="auto|cpu|cuda|mps", help="Where networks run.")]
SweepDevice = Annotated[
    str | None,
    Option(metavar="cuda|numpy|cpu", help="Where the analysis runs. By default, on a GPU with fast float64."),
]
Compile = Annotated[bool, Option("--compile", help="Run the networks under torch.compile.")]
Timezone = Annotated[str, Option(metavar="ZONE", help="The schedule's time zone.")]
Port = Annotated[
    int, Option(min=1, max=65535, help="The port of Prefect's UI, if farfield starts the server.")
]
ExportFolder = Annotated[
    Path, Argument(metavar="DIR", help="What `farfield export` wrote.", show_default=False)
]
Checkpoint = Annotated[Path | None, Option(metavar="FILE", help="Where the backbone's checkpoint now lies.")]
TrustCode = Annotated[
    bool,
    Option("--trust-code", help="Run the Python code that the export holds or names, as a factory's does."),
]
NoPictures = Annotated[bool, Option("--no-pictures", help="Keep all images out of the page.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show tracebacks, and Prefect's and Dask's logs.")]
