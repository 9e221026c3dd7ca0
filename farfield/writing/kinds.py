"""The kinds of output, and how an earlier one of each is recognised."""

import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from farfield._utils.names import EXPORT_ARRAYS, EXPORT_CARD

_FEATURE_COLUMNS = {"path", "digest", "embedding"}  # and `label`, if the set has labels


@dataclass(frozen=True)
class OutputKind:
    """A kind of output. `is_earlier` says whether a file or folder is one that farfield wrote."""

    noun: str
    is_earlier: Callable[[Path], bool] = lambda _: False
    named_by_user: bool = True
    """False if farfield chooses the name. Such a file replaces nothing but an earlier one."""
    members: Callable[[Path], str] | None = None
    """For a folder: gives a regular expression for the relative paths of an earlier one's own files."""


def file_start(file: Path) -> bytes:
    """Read enough of a file to recognise it by. What is not a file gives nothing."""
    if not file.is_file():
        return b""
    with file.open("rb") as stream:
        return stream.read(1 << 16)


def paths_file(rows: Path) -> Path:
    """Name the text file that lists the paths of the rows in an `.npy` file."""
    return rows.with_suffix(".paths.txt")


def _parquet_columns(file: Path) -> list[str]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with contextlib.suppress(pa.ArrowException, OSError):
        return list(pq.read_schema(file).names)
    return []


def _is_table(file: Path) -> bool:
    """Recognise a table of results: by its rules in LaTeX or as text, and otherwise by its first column."""
    start = file_start(file).decode(errors="replace")
    first_column = re.match(r"\W*(model|dataset|detector|protocol|selector|step|run|kind)\b", start)
    return bool(first_column) or start.startswith(r"\begin{tabular}") or "\n───" in start


def _is_figure(file: Path) -> bool:
    """Recognise a figure by its SVG file, which unlike most of matplotlib's has no date."""
    svg = file_start(file.with_suffix(".svg"))
    return b"Matplotlib" in svg and b"<dc:date>" not in svg


def _is_verdicts(file: Path) -> bool:
    start = file_start(file)
    if start.startswith(b"PAR1"):
        return _parquet_columns(file)[:3] == ["path", "score", "p_value"]
    return bool(re.match(rb'path,score,p_value,|\{"path": .*"p_value": ', start))


def _is_issues(file: Path) -> bool:
    start = file_start(file)
    if start.startswith(b"PAR1"):
        return _parquet_columns(file)[:4] == ["dataset", "sample", "path", "issue"]
    return bool(re.match(rb'dataset,sample,path,issue,|\{"dataset": .*"issue": ', start))


def _is_feature_parquet(file: Path) -> bool:
    return set(_parquet_columns(file)) - {"label", "thumbnail"} == _FEATURE_COLUMNS


def _is_feature_npy(file: Path) -> bool:
    return paths_file(file).is_file() and b"'descr': '<f4'" in file_start(file)[:128]


def _is_feature_paths(file: Path) -> bool:
    return _is_feature_npy(file.with_name(file.name.removesuffix(".paths.txt") + ".npy"))


def _is_feature_zarr(folder: Path) -> bool:
    return all((folder / name / "zarr.json").is_file() for name in _FEATURE_COLUMNS)


def _is_export(folder: Path) -> bool:
    """Recognise an export by its card or by its arrays, so that one with a damaged file can be replaced."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        if {"format", "arrays", "checksum"} <= set(json.loads((folder / EXPORT_CARD).read_bytes())):
            return True
    with contextlib.suppress(OSError):
        return b'"gaussians.mean"' in file_start(folder / EXPORT_ARRAYS)
    return False


def _export_members(folder: Path) -> str:
    members = [
        r"detector\.(json|onnx)",
        r"(arrays|weights)\.safetensors",
        r"backbone/(\w*config\.json|model[\w-]*\.safetensors(\.index\.json)?)",
        r"(.*/)?__pycache__/.*",
    ]
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        backbone = json.loads((folder / EXPORT_CARD).read_bytes())["backbone"]
        source = backbone["source"]
        members += map(re.escape, backbone.get("modules", ()))
        if source["kind"] == "factory":
            members.append(re.escape(source["name"].partition(":")[0] + ".py"))
    return "|".join(members)


TABLE = OutputKind("table", _is_table)
VERDICTS = OutputKind("table of verdicts", _is_verdicts)
ISSUES = OutputKind("table of an audit", _is_issues)
PAGE = OutputKind("page", lambda file: bool(re.search(rb": farfield \w+</title>", file_start(file))))
FIGURE = OutputKind("figure", _is_figure, named_by_user=False)
FEATURE_PARQUET = OutputKind("file of features", _is_feature_parquet)
FEATURE_NPY = OutputKind("file of features", _is_feature_npy)
FEATURE_PATHS = OutputKind("list of the features' paths", _is_feature_paths, named_by_user=False)
FEATURE_ZARR = OutputKind(
    "folder of features",
    _is_feature_zarr,
    members=lambda _: r"zarr\.json|(path|label|digest|embedding)/(zarr\.json|c(/\d+)+)",
)
EXPORT = OutputKind("export", _is_export, members=_export_members)
STUDY = OutputKind("study file")
