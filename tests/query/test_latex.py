"""Names stay readable in every format of a table."""

import pandas as pd
import pytest

from farfield.query.formats import as_latex


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("*ours", "{*}ours"),
        ("β-VAE", r"\ensuremath{\beta}-VAE"),
        ("Λ", r"\ensuremath{\Lambda}"),
        ("a--b_1", r"a-{}-b\_1"),
        ("cafe\u0301 ± 1", "café ± 1"),
        ("猫", "{[}U+732B]"),
    ],
)
def test_latex_holds_only_what_pdflatex_sets(name, expected):
    assert as_latex(pd.DataFrame({"model": [name]})).splitlines()[4] == expected + r" \\"
