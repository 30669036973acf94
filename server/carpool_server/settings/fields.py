"""The base of every settings table, and the kinds of value that keys take."""

import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    StrictStr,
    ValidationInfo,
)
from pydantic.fields import FieldInfo

from carpool_batching.core.dtypes import NUMPY_DTYPES
from carpool_server.common.names import NAME_RULE, is_name

MIB = 2**20
ANY_NAME = "NAME"
"""Stands, in a key's path, for a name that the user chooses."""


class Table(BaseModel):
    """A TOML table. Its fields' descriptions make the reference page."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())


def subtable(field: FieldInfo) -> tuple[tuple[str, ...], type[Table]] | None:
    """If `field` holds a table, or tables by name: the extra steps to one, and its type."""
    for kind in (field.annotation, *get_args(field.annotation)):
        if isinstance(kind, type) and issubclass(kind, Table):
            return ((ANY_NAME,) if get_origin(field.annotation) is dict else ()), kind
    return None


def all_keys(table: type[Table], path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Yields the path of every key in `table` and below it."""
    for key, field in table.model_fields.items():
        yield (*path, key)
        if inner := subtable(field):
            yield from all_keys(inner[1], (*path, key, *inner[0]))


def _byte_count(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # "1.024 MB" may mean a thousand of them, and "8G" is 10^9 to Kubernetes but 2^30 to Docker.
    size = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,2})?)\s?([kmgt])(ib?|b)", value.strip().lower())
    if size:
        base, power = 1000 if size[3] == "b" else 1024, 1 + "kmgt".index(size[2])
        return int(Decimal(size[1]) * base**power)
    raise ValueError(f'expected a number of bytes or a size such as "64 MiB", got {value!r}')


def _name(text: str) -> str:
    if not is_name(text):
        raise ValueError(NAME_RULE)
    return text


def _dtype(name: str) -> str:
    if name not in NUMPY_DTYPES:
        raise ValueError(f"expected one of {', '.join(NUMPY_DTYPES)}, got {name!r}")
    return name


def _local_path(value: Any, info: ValidationInfo) -> Path:
    """A relative path starts at the settings file's folder, which is the validation context."""
    if not isinstance(value, str | Path) or not value or "\0" in str(value):
        raise ValueError(f"expected a path, got {value!r}")
    try:
        return Path(info.context or "", Path(value).expanduser()).absolute()
    except RuntimeError:
        raise ValueError(f"there is no home folder for {value!r}") from None


def _path_or_url(text: str, info: ValidationInfo) -> str:
    return text if "://" in text else str(_local_path(text, info))


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


# The upper bounds keep values within what gRPC's options and the system's timers take.
MAX_COUNT = 2**31 - 1
Count = Annotated[StrictInt, Field(ge=1, lt=MAX_COUNT + 1)]
Bytes = Annotated[StrictInt, Field(ge=1), BeforeValidator(_byte_count)]
Duration = Annotated[float, Field(strict=True, ge=0, le=10**9, allow_inf_nan=False)]
Port = Annotated[StrictInt, Field(ge=0, le=65535)]
Version = Annotated[StrictInt, Field(ge=0, lt=2**63)]
Text = Annotated[StrictStr, Field(min_length=1)]
Name = Annotated[StrictStr, AfterValidator(_name)]
Dtype = Annotated[StrictStr, AfterValidator(_dtype)]
Shape = tuple[Annotated[StrictInt, Field(ge=-1)], ...]
LocalPath = Annotated[Path, BeforeValidator(_local_path)]
PathOrUrl = Annotated[Text, AfterValidator(_path_or_url)]
ONE_OR_MANY = BeforeValidator(_listed)
"""Lets a lone string stand for a list of one."""
Texts = Annotated[tuple[Text, ...], ONE_OR_MANY]
