"""Filling a page's template. A page is one file, and fetches nothing."""

import base64
import hashlib
import os
from importlib import resources
from pathlib import Path

import jinja2


def write_page(template: str, file: str | os.PathLike[str], **values: object) -> None:
    """Write a page that extends `base.html`. Its policy lets only the script that sorts tables run."""
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = resources.files(__package__).joinpath("templates/sort.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = pages.get_template(template).render(script=script, script_digest=digest, **values)
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(page, encoding="utf-8")
