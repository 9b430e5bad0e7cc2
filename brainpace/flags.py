"""absl flags from the fields of a settings class."""

from collections.abc import Collection, Mapping
from dataclasses import Field, dataclass, fields
from typing import Any

from absl import flags

from brainpace.errors import format_as_flags
from brainpace.settings import Settings, parse_field_type

_SCALAR_DEFINERS: dict[type, Any] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
}


class _TypedListParser(flags.ListParser):
    """absl's comma-separated list, with each item converted to `item_type`."""

    def __init__(self, item_type: type) -> None:
        super().__init__()
        self.item_type = item_type

    def parse(self, argument: Any) -> list[Any]:
        return [self.item_type(item) for item in super().parse(argument) if item != ""]


def _define_flag(setting: Field, **location: Any) -> None:
    kind, name = parse_field_type(setting), setting.name
    default: Any = setting.default
    help_text = format_as_flags(setting.metadata["help"])
    if setting.metadata["repeat"]:
        flags.DEFINE_multi_string(name, list(default) or None, help_text.rstrip("."), **location)
    elif kind.is_tuple:
        help_text = f"<{'|'.join(kind.choices)}>: {help_text}" if kind.choices else help_text
        parser, serializer = _TypedListParser(kind.item_type), flags.CsvListSerializer(",")
        items = list(default) if isinstance(default, tuple) else None
        flags.DEFINE(parser, name, items, help_text, serializer=serializer, **location)
    elif kind.choices:
        flags.DEFINE_enum(name, default, kind.choices, help_text, **location)
    else:
        _SCALAR_DEFINERS[kind.item_type](name, default, help_text, **location)


@dataclass(frozen=True)
class SettingsFlags[S: Settings]:
    """The flags of one settings class, as `define_flags` returns them."""

    settings_class: type[S]
    flag_values: flags.FlagValues

    def read(self, defaults: Mapping[str, object] | None = None) -> S:
        """Build the settings from the parsed flags.

        Args:
            defaults: Values for fields whose flag was not given. They take precedence over the
                published protocol, which applies if a flag `--recipe` exists and is "paper".

        Returns:
            The validated settings.
        """
        values = dict(defaults or {})
        for name in ("recipe", *(setting.name for setting in fields(self.settings_class))):
            if name in self.flag_values and not self.flag_values[name].using_default_value:
                values[name] = getattr(self.flag_values, name)
        return self.settings_class.from_mapping(values)

    @property
    def value(self) -> S:
        """The settings that the parsed flags give."""
        return self.read()


def define_flags[S: Settings](
    settings_class: type[S],
    flag_values: flags.FlagValues = flags.FLAGS,
    *,
    names: Collection[str] | None = None,
) -> SettingsFlags[S]:
    """Define an absl flag for each field of a settings class, as the commands do.

    Args:
        settings_class: A settings class, such as `brainpace.Design` or `cl_ad.TrainConfig`.
        flag_values: The registry to define the flags in; absl's global one by default.
        names: The fields to define flags for; all by default.

    Returns:
        A holder. After the flags are parsed, its `value` is an instance of `settings_class`.

    Examples:
        >>> from brainpace import Design
        >>> flag_values = flags.FlagValues()
        >>> design = define_flags(Design, flag_values)
        >>> _ = flag_values(["script", "--folds=3", "--shuffle_labels"])
        >>> design.value.folds, design.value.shuffle_labels
        (3, True)
    """
    # absl groups the help text by module name.
    heading = (settings_class.__doc__ or settings_class.__name__).split(".")[0]
    for setting in fields(settings_class):
        if names is None or setting.name in names:
            _define_flag(setting, flag_values=flag_values, module_name=heading)
    return SettingsFlags(settings_class, flag_values)
