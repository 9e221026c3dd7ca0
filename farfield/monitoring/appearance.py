"""What changed in brightness, sharpness, colour and size between two sets of batches."""

from collections.abc import Iterable, Sequence

import pandas as pd
from scipy.stats import mannwhitneyu

from farfield.monitoring.batches import ScannedFolder
from farfield.steps.monitoring import BatchVerdicts, measure_sample

COLUMNS = ["measure", "quiet", "now", "changed", "text"]
_MAX_BATCHES = 14  # on each side
_LEVEL = 0.001
# The least relative change of a median that is worth saying, and the words for a fall and for a rise.
_MEASURES = {
    "brightness": (0.15, "darker", "brighter"),
    "sharpness": (0.15, "more blurred", "sharper or noisier"),
    "saturation": (0.25, "less colourful", "more colourful"),
    "red": (0.08, "less red in colour", "redder in colour"),
    "green": (0.08, "less green in colour", "greener in colour"),
    "blue": (0.08, "less blue in colour", "bluer in colour"),
    "width": (0.1, "smaller in size", "larger in size"),
    "height": (0.1, "smaller in size", "larger in size"),
}


def compare_appearance(
    quiet: Sequence[BatchVerdicts], now: Sequence[BatchVerdicts], at_hand: ScannedFolder
) -> pd.DataFrame:
    """Tabulate each measure's median on both sides, whether it `changed`, and a `text` that says how."""
    before, after = (_measures(batches[-_MAX_BATCHES:], at_hand) for batches in (quiet, now))
    rows = []
    for measure, (least, fall, rise) in _MEASURES.items() if len(before) and len(after) else ():
        old, new = float(before[measure].median()), float(after[measure].median())
        is_large = abs(new - old) > least * max(old, new)
        changed = bool(is_large and mannwhitneyu(before[measure], after[measure]).pvalue < _LEVEL)
        rows.append((measure, old, new, changed, (fall if new < old else rise) if changed else "as before"))
    return pd.DataFrame(rows, columns=COLUMNS)


def describe_appearance(changes: pd.DataFrame) -> str:
    """Put a table of `compare_appearance` into one sentence."""
    if not len(changes):
        return (
            "There is no quiet batch whose brightness, sharpness, colour and size these can be compared with."
        )
    changed = changes[changes["changed"]].drop_duplicates("text")
    if not len(changed):
        return "Brightness, sharpness, colour and size are as in the quiet batches."
    parts = [
        f"{text} ({measure} {measure_text(new)}, from {measure_text(old)})"
        for measure, old, new, _, text in changed.itertuples(index=False)
    ]
    return f"Against the quiet batches, the images are {' and '.join(parts)}."


def measure_text(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _measures(batches: Iterable[BatchVerdicts], at_hand: ScannedFolder) -> pd.DataFrame:
    """Gather the stored measures. A batch that release 0.2.0 scored has none, so its files are measured."""
    tables = []
    for batch in batches:
        table = batch.appearance
        if table is None:
            table = measure_sample(batch.verdicts["digest"], at_hand.listings(batch.batch_name))
        if len(table):
            tables.append(table)
    return pd.concat(tables).drop_duplicates("digest") if tables else pd.DataFrame()
