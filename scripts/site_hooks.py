"""MkDocs hooks, so that pages which are written to be read as plain Markdown also make a site."""

import html
import importlib
import inspect
import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
TOP_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "CHANGELOG.md": "changelog.md"}
LINKED_FILES = ("examples/*.*", "prefect.yaml", "LICENSE")
PACKAGES = ("", ".detectors", ".evaluation", ".geometry", ".anchoring", ".report")
RETURNED = (
    "farfield.deploy.detector.Verdict",
    "farfield.query.recommendation.Recommendation",
    "farfield.query.changes.Comparison",
    "farfield.flows.plan.StudyPlan",
    "farfield.monitoring.result.Monitoring",
    "farfield.monitoring.explanation.Explanation",
)


def on_files(files, config):
    """Add the pages at the top of the repository, the files that pages link to, and the API reference."""
    for source, page in TOP_PAGES.items():
        text = (ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    sources = re.findall(r"\]\(\.\./(farfield/.+?\.py)\)", (ROOT / "docs/architecture.md").read_text("utf-8"))
    for file in (file for pattern in {*LINKED_FILES, *sources} for file in ROOT.glob(pattern)):
        files.append(File.generated(config, file.relative_to(ROOT).as_posix(), abs_src_path=str(file)))
    files.append(File.generated(config, "api.md", content=api_reference()))
    return files


def api_reference():
    lines = [
        "# API reference",
        "It is made from the docstrings. [Python](python.md) shows these names in use.",
    ]
    for package in (importlib.import_module(f"farfield{name}") for name in PACKAGES):
        members = (getattr(package, name) for name in package.__all__)
        documented = [item for item in members if inspect.isclass(item) or inspect.isfunction(item)]
        lines += [
            f"## {package.__name__}",
            *(f"::: {item.__module__}.{item.__name__}" for item in documented),
        ]
    return "\n\n".join([*lines, "## What they return", *(f"::: {name}" for name in RETURNED)])


def on_page_markdown(markdown, **_):
    for source, page in TOP_PAGES.items():
        markdown = re.sub(rf"\]\((\.\./)?{source}", f"]({page}", markdown)
    return markdown.replace("](../", "](")


def on_page_content(content, **_):
    """Turn formulas into MathML, which browsers draw without a script."""

    def as_mathml(match):
        return convert(html.unescape(match[2]), display="block" if match[1] == "div" else "inline")

    return re.sub(
        r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', as_mathml, content, flags=re.DOTALL
    )
