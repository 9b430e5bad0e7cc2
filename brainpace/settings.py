"""Frozen, validated settings. Each field is also a command-line flag of the same name."""

import math
import os
import types
from collections.abc import Iterable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, NamedTuple, Self, Union, get_args, get_origin

from brainpace.errors import InputError, require

_MAX_INT32 = 2**31 - 1
_TYPE_NAMES = {bool: "True or False", int: "an integer", float: "a number", str: "a string"}


def define_setting(
    default: Any,
    help_text: str,
    *,
    within: tuple[float, float] = (-math.inf, math.inf),
    repeat: bool = False,
) -> Any:
    """Declare a field of a `Settings` class.

    The annotation is bool, int, float, str or a `Literal` of strings, optionally in a
    `tuple[..., ...]` or with `| None`.

    Args:
        default: The default value.
        help_text: The description that `--help` and the API reference show.
        within: Inclusive bounds of a number, or of each number of a tuple.
        repeat: For a tuple, take one flag for each item in place of a comma-separated list.

    Returns:
        A dataclass field.
    """
    return field(default=default, metadata={"help": help_text, "within": within, "repeat": repeat})


def range_from(minimum: float) -> tuple[float, float]:
    """Return the bounds from `minimum` to the largest 32-bit integer."""
    return minimum, _MAX_INT32


class FieldType(NamedTuple):
    """The parts of a setting's annotation."""

    item_type: type
    choices: tuple[str, ...]
    is_tuple: bool
    is_optional: bool


def parse_field_type(setting: Field) -> FieldType:
    """Split the annotation of `setting` into its item type, choices and modifiers."""
    annotation: Any = setting.type
    is_optional = get_origin(annotation) in (Union, types.UnionType)
    annotation = get_args(annotation)[0] if is_optional else annotation
    is_tuple = get_origin(annotation) is tuple
    annotation = get_args(annotation)[0] if is_tuple else annotation
    choices = get_args(annotation) if get_origin(annotation) is Literal else ()
    return FieldType(str if choices else annotation, choices, is_tuple, is_optional)


def _convert_item(name: str, item: Any, kind: FieldType, bounds: tuple[float, float]) -> Any:
    # `item()` turns a NumPy or JAX scalar into the Python value.
    item = item.item() if getattr(item, "ndim", None) == 0 else item
    if kind.item_type is str and not kind.choices and isinstance(item, os.PathLike | Integral):
        item = str(item)  # A path, or a class label such as 1.
    accepted: Any = {int: Integral, float: Real}.get(kind.item_type, kind.item_type)
    if not isinstance(item, accepted) or isinstance(item, bool) != (kind.item_type is bool):
        raise InputError(f"{name} must be {_TYPE_NAMES[kind.item_type]}; got {item!r}.")
    require(
        not kind.choices or item in kind.choices,
        f"{name} must be one of {', '.join(kind.choices)}; got {item!r}.",
    )
    if kind.item_type in (int, float):
        require(
            bounds[0] <= item <= bounds[1],
            f"{name} must be in [{bounds[0]:.10g}, {bounds[1]:.10g}]; got {item}.",
        )
    return kind.item_type(item)


@dataclass(frozen=True)
class Settings:
    """Base class that checks each field's type, choices and range.

    A tuple field also accepts any iterable, or one item. A string is always one item.
    """

    PUBLISHED: ClassVar[dict[str, Any]] = {}
    """The values of the published protocol, where they differ from the defaults."""
    FORMAT_1_DEFAULTS: ClassVar[dict[str, Any]] = {}
    """The values that a format-1 run used for fields that are new or have a new default."""
    CLASSIFICATION_ONLY: ClassVar[tuple[str, ...]] = ()
    """The fields that a regression requires to have their defaults."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, kind = getattr(self, setting.name), parse_field_type(setting)
            if value is None and kind.is_optional:
                continue
            name = f"{type(self).__name__}.{setting.name}"
            is_sequence = (
                kind.is_tuple and isinstance(value, Iterable) and not isinstance(value, str)
            )
            items = tuple(
                _convert_item(name, item, kind, setting.metadata["within"])
                for item in (value if is_sequence else [value])
            )
            object.__setattr__(self, setting.name, items if kind.is_tuple else items[0])

    def check_for_regression(self) -> None:
        """Raise `InputError` if a field of `CLASSIFICATION_ONLY` differs from its default."""
        for name in self.CLASSIFICATION_ONLY:
            value = getattr(self, name)
            is_published = name in self.PUBLISHED and value == self.PUBLISHED[name]
            require(
                value == getattr(type(self), name),
                f'`{name}` applies to classes, not to `task="regression"`; got {value!r}. Omit it'
                + (', and `recipe="paper"`, which sets it.' if is_published else "."),
            )

    @property
    def is_published(self) -> bool:
        """Whether every value of the published protocol is in effect."""
        return self == replace(self, **self.PUBLISHED)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Build the settings from the entries of `values` that name a field.

        Args:
            values: Values by field name. If "recipe" is "paper", the published protocol supplies
                the fields that are absent.

        Returns:
            The settings.
        """
        own = {s.name: values[s.name] for s in fields(cls) if s.name in values}
        return cls.paper(**own) if values.get("recipe") == "paper" else cls(**own)

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """Build the settings of the published protocol.

        Args:
            **changes: Fields that override the protocol.

        Returns:
            The settings.
        """
        return cls(**cls.PUBLISHED | changes)


def select_settings(
    options: Settings | Iterable[Settings] | None, *settings_classes: type[Settings]
) -> tuple[Any, ...]:
    """Sort `options` by class.

    Args:
        options: None, one settings object, or several.
        *settings_classes: The classes that are accepted.

    Returns:
        For each class, its instance in `options`, or else its defaults.
    """
    items = list(options) if isinstance(options, list | tuple) else [options] if options else []
    by_class = {type(item): item for item in items}
    require(
        len(by_class) == len(items) and by_class.keys() <= set(settings_classes),
        f"options takes at most one each of {', '.join(c.__name__ for c in settings_classes)}; "
        f"got {', '.join(type(item).__name__ for item in items)}.",
    )
    return tuple(by_class.get(each) or each() for each in settings_classes)
