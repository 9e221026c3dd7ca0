"""Reading YAML as text, with line numbers and within limits.

YAML would turn the name `010` into 8 and `no` into False. Here every scalar stays a string, and the schema
gives each field its type.
"""

import contextlib
import re
from typing import Any

import yaml

from farfield.errors import InputError

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2 << 20, 32, 200_000
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)

Place = tuple[str | int, ...]


class Unquoted(str):
    """A scalar that was written without quotes."""

    __slots__ = ()


def as_scalar(text: str) -> Any:
    """Convert unquoted text to the number or boolean that it spells. Other text stays text."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            if re.search(r"\d", text):
                return kind(text)
    return {"true": True, "false": False}.get(text.lower(), str(text))


def typed(value: Any) -> Any:
    """Apply `as_scalar` to the unquoted text in a value, for arguments that no schema describes."""
    if isinstance(value, dict):
        return {name: typed(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [typed(inner) for inner in value]
    return as_scalar(value) if isinstance(value, Unquoted) else value


def parse(text: str, file: str) -> tuple[Any, dict[Place, int]]:
    """Parse YAML, and return it with the line where each value starts. Keys without a value are dropped."""
    text = re.sub(
        r"(?m)(^[ -]*\xa0[ \xa0-]*|(?<=[:,])\xa0+|\xa0+$)",
        lambda spaces: spaces[0].replace("\xa0", " "),
        text,
    )
    try:
        depth = 0
        for event in yaml.parse(text, _LOADER):  # flat, so that depth is known before anything recurses
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise _too_deep(file)
        root = yaml.compose(text, _LOADER)
    except yaml.MarkedYAMLError as error:
        # The parser has a limit of its own, which it may reach while reading ahead.
        if "nesting depth" in str(error.problem):
            raise _too_deep(file) from None
        line = error.problem_mark.line if error.problem_mark else 0
        hint = (
            " Indent with spaces, not tabs." if "\t" in text.split("\n")[min(line, text.count("\n"))] else ""
        )
        raise InputError(f"{file}, line {line + 1}: this is not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    lines: dict[Place, int] = {}
    visited = 0

    def build(node: yaml.Node, place: Place, depth: int) -> Any:
        nonlocal visited
        visited += 1
        if depth > MAX_DEPTH:
            raise _too_deep(file)
        if visited > MAX_VALUES:
            raise InputError(f"{file} has more than {MAX_VALUES:,} values once its aliases are expanded.")
        lines.setdefault(place, node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode):
            if node.style:
                return node.value
            if re.fullmatch("[\u201c\u2018].*[\u201d\u2019]", node.value):
                raise InputError(
                    f"{file}, line {lines[place]}: {node.value} has curly quotes. Use straight ones."
                )
            return None if node.value in ("", "~", "null") else Unquoted(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [build(item, (*place, index), depth + 1) for index, item in enumerate(node.value)]
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{file}, line {line}: a key must be plain text.")
            if key.value in own:
                raise InputError(
                    f"{file}, line {line}: the key {key.value!r} is repeated from line "
                    f"{lines[*place, key.value]}. Keep one, or rename one."
                )
            lines[*place, key.value] = line
            built = build(value, (*place, key.value), depth + 1)
            if key.value != "<<":
                own[key.value] = built
                continue
            for base in built if isinstance(built, list) else [built]:
                if not isinstance(base, dict):
                    raise InputError(f"{file}, line {line}: `<<` merges mappings only.")
                merged = base | merged
        # A data set's name with nothing after it is a mistake, and must not vanish.
        is_name = place[-1:] in (("ood",), ("shifted",), ("probes",), ("test",), ("arguments",))
        return {key: value for key, value in (merged | own).items() if value is not None or is_name}

    return (build(root, (), 0) if root else None), lines


def _too_deep(file: str) -> InputError:
    return InputError(
        f"{file} is nested more than {MAX_DEPTH} levels deep, or has an alias that contains itself."
    )
