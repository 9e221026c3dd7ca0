"""`audit`: what is wrong in a study's train and val sets, or in any one data set."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from farfield._utils.display import showing_progress
from farfield._utils.names import TRAIN, VAL
from farfield._utils.options import Location, Options
from farfield.errors import InputError, require_posix
from farfield.features.data.listing import Listing
from farfield.flows.embed import EmbedRequest, cache_features
from farfield.flows.engines import execute
from farfield.flows.graph import add_model
from farfield.flows.run import Plan, Run, distinct, missing_jobs
from farfield.flows.study import open_study
from farfield.steps.audit import Checks, add_audit
from farfield.steps.core.graph import Graph
from farfield.steps.core.workers import Compute
from farfield.steps.datasets import add_indexes
from farfield.steps.embedding.planner import Embed
from farfield.steps.fused import with_inner_layer
from farfield.steps.precomputed import add_import
from farfield.steps.rows import EmbeddedSet
from farfield.storage.store import Store
from farfield.study import load_study
from farfield.study.entries import EntryLike, read_single_embedding
from farfield.study.loading import validate
from farfield.study.sets import EmbeddingSet, StudySet
from farfield.writing import Destination, input_paths, writing
from farfield.writing.kinds import ISSUES, PAGE
from farfield.writing.tables import TABLE_FORMATS, write_table

if TYPE_CHECKING:
    import pandas as pd

    from farfield.query.audit import Audit

PathLike = str | os.PathLike[str]

log = logging.getLogger(__name__)


def audit(
    data: Any,
    model: EntryLike | None = None,
    store: PathLike | None = None,
    *,
    output: PathLike | None = None,
    pictures: bool = True,
    on_error: str | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    device: str = "auto",
    quiet: bool = False,
    verbose: bool = False,
) -> "pd.DataFrame":
    """Find wrong labels, near duplicates, leaks from train into val, and outliers.

    Parameters
    ----------
    data
        A study, as a file or a mapping. Or one data set: images as `embed` takes them, a file of precomputed
        embeddings, or the arrays `X` or `(X, y)`.
    model
        For a study, one of its models' names, by default the first. For images, a model as `embed` takes it.
    store
        For one data set, a folder or an `s3://` address. The default is `./store`.
    output
        A page (`.html`), or a table of the flagged rows (`.csv`, `.jsonl` or `.parquet`), to write.
    pictures
        False keeps all images out of the page.
    on_error
        For one set of images, `skip` leaves out those that cannot be decoded.
    scheduler, workers, device, quiet, verbose
        As in `farfield.run`.

    Returns
    -------
    A row for each image and each kind of issue that applies to it, the most suspect of each kind first.

    Examples
    --------
    >>> issues = farfield.audit("study.yaml", output="audit.html")  # doctest: +SKIP
    >>> issues.query("issue == 'label' and flagged")[["path", "suggested_label"]]  # doctest: +SKIP
    """
    options = AuditOptions(data, model, store, output, pictures, on_error)
    with contextlib.nullcontext() if quiet else showing_progress(verbose=verbose):
        return run_audit(options, Compute(scheduler, workers, device, verbose=verbose)).issues


@dataclass(frozen=True)
class AuditOptions:
    """What to audit, and what to write. The fields are the parameters of `audit`."""

    data: Any
    model: EntryLike | None
    store: PathLike | None
    output: PathLike | None
    pictures: bool
    on_error: str | None

    def destination(self, inputs: Any) -> Destination | None:
        """Check the output's path, which must not be among the `inputs`."""
        if self.output is None:
            return None
        path = Path(self.output)
        if path.suffix.lower() not in (".html", ".htm", *TABLE_FORMATS):
            raise InputError(
                f"An audit writes a page or a table, so {path} must end in .html, .csv, .jsonl or .parquet."
            )
        return Destination(
            path, ISSUES if path.suffix.lower() in TABLE_FORMATS else PAGE, input_paths(inputs)
        )


@dataclass(frozen=True)
class _Subject:
    """The sets to audit. `lay_out` adds the steps that give their rows, and returns None while those wait."""

    name: str
    model: str
    store: Store
    given: Mapping[str, StudySet]
    lay_out: Callable[[Graph], Mapping[str, EmbeddedSet] | None]
    destination: Destination | None


def run_audit(options: AuditOptions, compute: Compute) -> "Audit":
    """Compute the checks that the store lacks, and write the output. This is the one body of `audit`."""
    from farfield.query.audit import read_audit

    require_posix("An audit")
    with _open_subject(options, compute) as subject:
        checks, listings = _check(subject, compute)
    found = read_audit(subject.store, subject.model, checks, subject.given)
    for note in found.notes:
        log.warning(note)
    if subject.destination and subject.destination.kind is PAGE:
        from farfield.report.audit_page import write_audit_page

        files = {
            name: item.file.path for name, item in subject.given.items() if isinstance(item, EmbeddingSet)
        }
        # Arrays were in temporary files, which no review could name.
        sources: dict[str, Listing | str] = {
            name: path for name, path in files.items() if Path(path).exists()
        }
        store = subject.store.location
        write_audit_page(
            found, subject.name, subject.destination, sources | listings, store, pictures=options.pictures
        )
    elif subject.destination:
        _write_flagged(found.flagged, subject.destination)
    return found


def _check(subject: _Subject, compute: Compute) -> tuple[Checks, dict[str, Listing]]:
    """Run the audit's steps, and those that they wait for. Return their outputs, and each set's images."""
    laid_out: list[tuple[Checks, dict[str, Listing]]] = []

    def build(failed: Collection[str]) -> Plan:
        graph = Graph(subject.store, subject.store.keys())
        if (sets := subject.lay_out(graph)) is None:
            wanted = {ref.key for refs in graph.waiting.values() for ref in refs}
        else:
            embedded = {job.key: job.step.listing for job in graph.jobs_of(Embed)}
            images = {
                name: embedded[item.rows.key] for name, item in sets.items() if item.rows.key in embedded
            }
            before = len(graph.jobs)
            laid_out[:] = [(add_audit(graph, subject.model, sets, images), images)]
            wanted = {job.key for job in graph.jobs[before:]}
            to_embed = (item for item in sets.values() if item.rows.key not in graph.done)
            wanted |= {item.inner.key for item in to_embed if item.inner}
        for job in reversed(graph.jobs):  # a study's other sets are not embedded for this
            wanted.update(job.step.inputs if job.key in wanted else ())
        return Plan(
            graph, [] if failed else distinct(job for job in missing_jobs(graph) if job.key in wanted)
        )

    run = Run("audit", subject.store, compute, build, publish=lambda _: None)  # gc may take these few bytes
    if run.plan().todo:
        execute(run)
    run.raise_first_failure()
    return laid_out[0]


def _open_subject(options: AuditOptions, compute: Compute) -> contextlib.AbstractContextManager[_Subject]:
    data = options.data
    is_file = isinstance(data, str | os.PathLike) and Path(data).suffix.lower() in (".yaml", ".yml")
    if is_file or (isinstance(data, Mapping) and "models" in data):
        return _study(options, compute)
    return contextlib.nullcontext(_images(options, compute)) if options.model else _precomputed(options)


@contextlib.contextmanager
def _study(options: AuditOptions, compute: Compute) -> Iterator[_Subject]:
    """Open a study's train and val sets, under one of its models."""
    if options.store or options.on_error:
        raise InputError("A study names its own `store` and `on_error`, so leave them out here.")
    study = load_study(options.data)
    destination = options.destination(study)
    name = str(options.model or study.models[0].name)
    if not options.model and len(study.models) > 1:
        log.info("Auditing with %s, the study's first model. --model chooses another.", name)
    with open_study(options.data, compute, [name]) as opened:
        opened.check_factories()
        inputs = opened.inputs
        entry = next(entry for entry in inputs.study.models if entry.name == name)
        given: Mapping[str, StudySet] = inputs.embeddings[name] if entry.embeddings else inputs.images

        def lay_out(graph: Graph) -> Mapping[str, EmbeddedSet] | None:
            model = add_model(graph, inputs, entry, add_indexes(graph, inputs.images))
            if model and entry.fuse:  # or the next run would pass the same images through the network again
                model = with_inner_layer(model)
            return {TRAIN: model.train, VAL: model.val} if model else None

        yield _Subject(inputs.study.name, name, inputs.store, given, lay_out, destination)


def _images(options: AuditOptions, compute: Compute) -> _Subject:
    """Embed and pin one set of images, as `embed` does."""
    assert options.model
    request = EmbedRequest.parse(options.data, options.model, options.store or "store", options.on_error)
    destination = options.destination(request)
    cached = cache_features(request, compute)

    def lay_out(graph: Graph) -> Mapping[str, EmbeddedSet]:
        graph.jobs += cached.jobs
        return {request.name: cached.embedded}

    given = {request.name: cached.images}
    return _Subject(request.name, request.model.name, Store(request.store), given, lay_out, destination)


@contextlib.contextmanager
def _precomputed(options: AuditOptions) -> Iterator[_Subject]:
    """Open one file of embeddings. Arrays are in a temporary file until the block ends."""
    if options.on_error:
        raise InputError("`on_error` is for images, which need a model.")
    store = Store(validate(_StoreOption, {"store": options.store or "store"}, "audit").store)
    store.exists()  # a store of a newer format is refused before anything is read
    with tempfile.TemporaryDirectory(prefix="farfield-") as spool:
        file, given = read_single_embedding(options.data, Path(spool))
        name = "rows" if Path(file.path).is_relative_to(spool) else PurePosixPath(file.path).name
        for note in given.report.notes:
            log.warning("%s: %s", name, note)

        def lay_out(graph: Graph) -> Mapping[str, EmbeddedSet]:
            return {name: add_import(graph, "precomputed", name, given)}

        yield _Subject(name, "these embeddings", store, {name: given}, lay_out, options.destination(file))


class _StoreOption(Options):
    store: Location


def _write_flagged(flagged: "pd.DataFrame", destination: Destination) -> None:
    import pyarrow as pa

    kinds = {"object": pa.string(), "Int64": pa.int64(), "float64": pa.float64(), "bool": pa.bool_()}
    schema = pa.schema([(name, kinds[str(kind)]) for name, kind in flagged.dtypes.items()])
    with writing(destination) as (staged,):
        rows = pa.Table.from_pandas(flagged, schema, preserve_index=False)
        write_table(staged, TABLE_FORMATS[destination.path.suffix.lower()], schema, [rows])
