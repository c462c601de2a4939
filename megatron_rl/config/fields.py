"""The types that config keys share, and how text becomes each."""

import os
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def changed(section: Section, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if getattr(section, key) != type(section).model_fields[key].default]


def as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def absolute(path: Path) -> Path:
    """The saved config must run from any working directory."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 - Path.expanduser raises on an unknown ~user


def _whole_number(value: Any) -> Any:
    """Let `4.096e5` stand for an integer."""
    try:
        number = Decimal(value)
    except (InvalidOperation, TypeError, ValueError):
        return value
    return int(number) if number.is_finite() and abs(number) < 2**63 and number == int(number) else value


Count = Annotated[int, BeforeValidator(_whole_number), Field(ge=1)]
Natural = Annotated[int, BeforeValidator(_whole_number), Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, le=1)]
Location = Annotated[Path, AfterValidator(absolute)]
