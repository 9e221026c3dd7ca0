"""The dates in the names of batches, and the order that they give."""

import contextlib
import re
from collections.abc import Collection, Iterator
from datetime import date

from farfield.errors import InputError, abbreviate
from farfield.features.data.names import natural_order

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_NAME = "(?<![a-z])(?:" + "|".join(f"{month}|{month[:3]}" for month in _MONTHS) + "|sept)(?![a-z])"
_PARTS = {
    "Y": r"(?P<year>(?:19|20)\d\d)",
    "y": r"(?P<year>\d\d)",
    "M": r"(?P<month>\d\d)",
    "m": r"(?P<month>\d\d?)",
    "N": rf"(?P<month>{_NAME})",
    "D": r"(?P<day>\d\d)",
    "d": r"(?P<day>\d\d?)(?:st|nd|rd|th)?",
    "-": r"[-_./, ]+(?:(?:month|day)=)?",
    "~": r"[-_./, ]*",
    ":": r"[-_.]",
    "H": r"(?:\d\d){0,3}",
}


def _patterns(*spellings: str) -> list[re.Pattern[str]]:
    texts = ("".join(_PARTS[part] for part in spelling) for spelling in spellings)
    return [re.compile(rf"(?<!\d){text}(?!\d)", re.IGNORECASE) for text in texts]


_PLAIN = _patterns("Y-m-d", "Y~MDH", "YM-D", "Y~N~d", "d~N~Y", "N~d-Y")
# A name that fits several of these is read in the way that fits the other names too.
_READINGS = (_patterns("d-m-Y", "DMY"), _patterns("m-d-Y", "MDY"))
_SHORT_READINGS = (_patterns("y:M:D", "y:N:D"), _patterns("D:M:y", "d~N~y"), _patterns("M:D:y", "N:d:y"))
_PARTIAL = _patterns("Y-m", "Y~N", "N~Y", "m-Y", "N~d", "d~N", "N")
_YEAR_OR_MONTH = re.compile(rf"(?:.*/)?(?:19|20)\d\d(?:[-_./ ]*(?:\d\d?|{_NAME}))?", re.IGNORECASE)
_LEAP_YEAR = 2000  # stands in for a missing one


def names_a_day(name: str) -> bool:
    """Tell whether a name holds a day with its month and a year of four digits."""
    return any(_read(name, patterns) for patterns in (_PLAIN, *_READINGS))


def names_a_year_or_month(name: str) -> bool:
    """Tell whether a path ends as `2026` or `2026/03` do."""
    return bool(_YEAR_OR_MONTH.fullmatch(name)) and not names_a_day(name)


def date_batches(names: Collection[str]) -> dict[str, date | None]:
    """Return each name's date, in order of date. Names without one come last, in numeric order."""
    dates = {name: _read(name, _PLAIN) for name in sorted(names, key=natural_order)}
    for readings in (_READINGS, _SHORT_READINGS):
        dates |= _likely_dates([name for name in dates if not dates[name]], readings)[0]
    dates = {name: day or _read(name, _PARTIAL) for name, day in dates.items()}
    return dict(sorted(dates.items(), key=lambda item: item[1] or date.max))


def require_order(names: Collection[str], earlier: Collection[str] = ()) -> None:
    """Raise `InputError` if the order of `names` depends on whether the day or the month comes first.

    The names of `earlier` batches may settle that.
    """
    unread = [name for name in sorted({*names, *earlier}, key=natural_order) if not _read(name, _PLAIN)]
    for readings in (_READINGS, _SHORT_READINGS):
        likely = _likely_dates(unread, readings)
        orders = {
            tuple(name for name in sorted(dates, key=dates.__getitem__) if name in names) for dates in likely
        }
        if len(orders) > 1:
            raise InputError(
                f"The batches {abbreviate(min(orders), 4)} have no certain order, since the day or the month "
                "could come first. Name them as YEAR-MONTH-DAY. A renamed batch keeps its history."
            )
        unread = [name for name in unread if name not in likely[0]]


def _likely_dates(names: list[str], readings: tuple[list[re.Pattern[str]], ...]) -> list[dict[str, date]]:
    """Read names in each way that fits the most and does not scatter them over years, the tightest first."""

    def days_spanned(dates: dict[str, date]) -> int:
        return (max(dates.values()) - min(dates.values())).days if dates else 0

    found = [{name: day for name in names if (day := _read(name, patterns))} for patterns in readings]
    found = sorted((dates for dates in found if len(dates) == max(map(len, found))), key=days_spanned)
    return [dates for dates in found if days_spanned(dates) < days_spanned(found[0]) + 365]


def _read(name: str, patterns: list[re.Pattern[str]]) -> date | None:
    return next(_dates_in(name, patterns), None)


def _dates_in(name: str, patterns: list[re.Pattern[str]]) -> Iterator[date]:
    for pattern in patterns:
        if match := pattern.search(name):
            parts = match.groupdict()
            year, month = int(parts.get("year", _LEAP_YEAR)), parts["month"].lower()
            number = int(month) if month.isdigit() else [full[:3] for full in _MONTHS].index(month[:3]) + 1
            with contextlib.suppress(ValueError):
                yield date(year + 2000 if year < 100 else year, number, int(parts.get("day", 1)))
