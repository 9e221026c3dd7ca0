"""Filling a page's template. A page is one file, and fetches nothing."""

import base64
import hashlib
from importlib import resources

import jinja2

from farfield.writing import Destination


def write_page(template: str, destination: Destination, **values: object) -> None:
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
    destination.write_bytes(page.encode())
