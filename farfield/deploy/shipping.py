"""Scoring in another process, which may be on a machine that has none of the export's files."""

import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from farfield._utils.plugins import source_digest
from farfield.deploy.detector import Detector, Verdict
from farfield.deploy.exporting import pack_weights
from farfield.deploy.scoring import Outcomes
from farfield.errors import InputError
from farfield.features.backbone import Backbone
from farfield.features.data.labels import objects
from farfield.features.data.listing import Listing
from farfield.features.extraction.chunks import undigested_images
from farfield.features.extraction.extractor_group import ExtractorGroup
from farfield.features.networks.sources import FactorySource, Source, TrainedSource

_PATH_FIELDS = ("name", "checkpoint", "folder")


@dataclass(frozen=True)
class PackedDetector:
    """A detector with the files of its network, which `backbone` names within the folder `packed_in`."""

    detector: Detector
    backbone: Backbone
    packed_in: str
    files: Mapping[str, bytes]

    @classmethod
    def of(cls, detector: Detector) -> "PackedDetector":
        """Pack what `export --weights` would, so that the network needs neither a checkpoint nor the hub."""
        backbone, source = detector.backbone, detector.backbone.source
        if isinstance(source, TrainedSource) and source.checkpoint:  # its file also says how to build it
            backbone = backbone.replace(read_weights=Path(source.checkpoint).read_bytes)
        with tempfile.TemporaryDirectory() as folder:
            backbone = pack_weights(backbone, Path(folder))
            files = [file for file in Path(folder).rglob("*") if file.is_file()]
            contents = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
        return cls(detector, backbone, folder, contents)

    @contextlib.contextmanager
    def unpacked(
        self, device: str, parent: str | None = None, *, freeze: bool
    ) -> Iterator[Callable[[Listing], Outcomes]]:
        """Load the network from a temporary folder in `parent`, and yield a function that scores a block."""
        with tempfile.TemporaryDirectory(prefix="farfield-export-", dir=parent) as folder:
            for name, content in self.files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            backbone = self.backbone.replace(source=self._source_in(folder))
            extractor = backbone.extractor(backbone.load(), device)
            extractor.freeze = freeze
            with ExtractorGroup({backbone.digest: extractor}) as group:  # one set of decoders for all blocks
                yield functools.partial(self._score, group)

    def _source_in(self, folder: str) -> Source:
        """Point the source at the unpacked files.

        A factory runs from its own folder if this machine has that, since it may read other files there.
        """
        source, original = self.backbone.source, self.detector.backbone.source
        paths = {
            field: folder + path.removeprefix(self.packed_in)
            for field in _PATH_FIELDS
            if (path := getattr(source, field)) and path.startswith(self.packed_in)
        }
        if isinstance(original, FactorySource):
            with contextlib.suppress(InputError, OSError):
                if (
                    source_digest(original.name, original.folder)
                    == self.backbone.identity.preprocessing["source"]
                ):
                    paths["folder"] = original.folder
        return dataclasses.replace(source, **paths)

    def _score(self, group: ExtractorGroup, listing: Listing) -> Outcomes:
        (block,) = group.embed([undigested_images(listing)])
        for failure in block.failures.values():
            raise failure
        outcomes: dict[int, Verdict | InputError] = dict(block.unreadable)
        if len(block.rows):
            (layers,) = block.embeddings.values()
            outcomes.update(zip(block.rows.tolist(), self.detector.verdicts(layers), strict=True))
        return [outcomes[row] for row in range(len(listing))]


@dataclass(frozen=True)
class SentBlock:
    """A block of images, with the sender's working folder and the size of each loose file there."""

    listing: Listing
    folder: str
    sizes: Sequence[int | None]

    @classmethod
    def of(cls, listing: Listing) -> "SentBlock":
        sizes = list(map(_readable_size, listing.files)) if listing.storage == "files" else []
        return cls(listing, str(Path.cwd()), sizes)

    def scored_by(self, score: Callable[[Listing], Outcomes]) -> Outcomes:
        """Score the block on the receiving machine. Errors name each file as the sender was given it."""
        if self.listing.storage != "files":  # a container's images are checked against their digests
            return score(self.listing)
        files = [str(Path(self.folder, file)) for file in self.listing.files]
        differs = [_readable_size(file) != size for file, size in zip(files, self.sizes, strict=True)]
        outcomes = list(score(self.listing.replace(files=objects(files))))
        for row, (file, given) in enumerate(zip(files, self.listing.files, strict=True)):
            if differs[row]:  # or it would pass for an unreadable image, or for the sender's
                outcomes[row] = _OtherFileError(f"{given} changed or vanished while it was being scored.")
            elif isinstance(outcome := outcomes[row], InputError):
                outcomes[row] = InputError(str(outcome).replace(file, given))
        return outcomes

    def check(self, outcomes: Outcomes) -> None:
        """On the sender, raise `InputError` if a file differed on the receiver but is unchanged here."""
        for outcome, file, size in zip(outcomes, self.listing.files, self.sizes, strict=False):
            if isinstance(outcome, _OtherFileError) and _readable_size(file) == size:
                raise InputError(
                    f"A worker does not see the same {Path(self.folder, file)} as this machine. The images "
                    "must have the same path on every machine, or be shards on S3."
                )


class _OtherFileError(InputError):
    """A loose file's size on a worker is not the one that the sender saw."""


def _readable_size(file: str) -> int | None:
    with contextlib.suppress(OSError):
        return Path(file).stat().st_size if os.access(file, os.R_OK) else None
    return None
