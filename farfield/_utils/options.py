"""The base of everything that a study file configures."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetJsonSchemaHandler,
    ValidationInfo,
    model_validator,
)
from pydantic_core import CoreSchema, PydanticCustomError

from farfield.errors import suggestion


class Options(BaseModel):
    """Immutable settings, in which an unknown key is an error with a suggestion."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def expand(cls, value: Any) -> Any:
        """Expand a short form, such as a bare path, into its mapping. Subclasses override this."""
        return value

    @classmethod
    def __get_pydantic_json_schema__(cls, core: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        """Add the short form to the JSON schema, so that editors accept it."""
        schema = handler(core)
        full = handler.resolve_ref_schema(schema)
        if isinstance(cls.expand("text"), dict) and "properties" in full:
            full["type"] = ["object", "string"]
            full["required"] = [name for name in full.get("required", ()) if name != "name"]
        return schema

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        """Expand a short form, and refuse an unknown key with a suggestion."""
        value = cls.expand(value)
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                hint = suggestion(str(key), cls.model_fields)
                raise PydanticCustomError(
                    "unknown_key", "unknown key '{key}'. {hint}", {"key": key, "hint": hint}
                )
        return value


def base_folder(info: ValidationInfo) -> Path:
    """Return the folder that relative paths start from: the study file's, or else the working one."""
    return Path((info.context or {}).get("folder") or Path.cwd())


def _locate(path: str, info: ValidationInfo) -> str:
    """Make a path absolute, and leave an address as it is. Refuse an address with credentials."""
    if not path.strip():
        raise ValueError("the path is empty")
    if "://" in path:
        if "@" in path.split("/")[2]:
            raise ValueError("an address must not hold credentials. Put them in the AWS_* variables")
        return path
    if path.startswith("torchvision:"):
        return path
    return os.path.normpath(base_folder(info) / Path(path.replace("\\", "/")).expanduser())


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Location = Annotated[str, BeforeValidator(_as_text), AfterValidator(_locate)]
"""A path, made absolute, or an address."""
