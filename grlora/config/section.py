"""How a setting is declared: its type, default and help text, and when it matters."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from grlora.errors import InputError, redact, unknown

Count = Annotated[int, Field(ge=1, le=10**7)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, le=1)]

# A setting matters from the first task's training, only from the second's, or only to the head and its evaluation.
Stage = Literal["first", "second", "head"]


class When(NamedTuple):
    """A condition under which a setting is read."""

    hint: str  # Settings under which it holds, as a user would type them.
    holds: Callable[[Mapping[str, Any]], object]  # Takes the run's settings by their dotted keys.


class Declared(NamedTuple):
    """All that is known of one setting."""

    section: type["Section"]
    default: Any
    help: str
    stage: Stage
    when: When | None


def setting(default: Any, help: str, *, stage: Stage | None = None, when: When | None = None, **limits: Any) -> Any:
    """Declare a field of a `Section`.

    Args:
        default: Its value unless a preset or the user gives another.
        help: A sentence, for error messages and `grlora settings`.
        stage: When it starts to matter, if that is not the section's `stage`.
        when: If given, a run reads the setting only under this condition, and refuses it otherwise.
        limits: Pydantic's constraints, such as `ge=0`.
    """
    usage: Any = {"stage": stage, "when": when}
    return Field(default, description=help, json_schema_extra=usage, **limits)


class Section(BaseModel):
    """Typed settings whose keys share a `prefix`: the field `weight` under the prefix `lms` is `lms.weight`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    prefix: ClassVar[str]
    stage: ClassVar[Stage] = "first"

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_truth_values_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation not in (bool, bool | None):
            raise ValueError("Input should not be true or false")
        return value

    @classmethod
    def key(cls, name: str) -> str:
        return f"{cls.prefix}.{name}" if cls.prefix else name

    @classmethod
    def declared(cls) -> dict[str, Declared]:
        """Its settings, by their dotted keys."""
        found = {}
        for name, field in cls.model_fields.items():
            usage: Any = field.json_schema_extra or {}
            default, stage = field.get_default(call_default_factory=True), usage.get("stage") or cls.stage
            found[cls.key(name)] = Declared(cls, default, field.description or "", stage, usage.get("when"))
        return found


S = TypeVar("S", bound=Section)


def validated(section: type[S], values: Mapping[str, Any]) -> S:
    """The section with these values, which are given by their dotted keys."""
    names = {section.key(name): name for name in section.model_fields}
    if strange := [key for key in values if key not in names]:
        raise unknown("setting", strange[0], names)
    try:
        return section(**{names[key]: value for key, value in values.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"] or (key := section.key(str(problem["loc"][0]))) not in values:
            raise InputError(f"{section.key('.'.join(map(str, problem['loc'])))}: {reason}.") from None
        value = redact(values[key]) if isinstance(values[key], str) else values[key]
        raise InputError(f"{key}={reprlib.repr(value)}: {reason}. ({section.declared()[key].help})") from None


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        inner = flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
        if repeated := flat.keys() & inner.keys():
            raise InputError(f"{repeated.pop()} is given twice. Keep one.")
        flat |= inner
    return flat
