"""Help pages that name what a user types, where Typer would show Python's types, such as `<bool>` and `<list[str]>`."""

from typing import Any

from typer import TyperException
from typer.core import TyperGroup, TyperOption

from megatron_rl.config.messages import valid_keys
from megatron_rl.config.suggestions import likely_key
from megatron_rl.utils.errors import ConfigError

_VALUE_NAMES = {"<int": "N", "<float": "NUMBER", "<path": "PATH"}


class ReadableHelp(TyperGroup):
    """The group of all commands. Typer has no option to hide a type, so this replaces the method that shows it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _name_values(self, ctx)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except TyperException as error:
            _explain_key_given_as_option(error)
            raise


def _explain_key_given_as_option(error: Any) -> None:
    """Raises `ConfigError` if Typer refused an option that stands for a config key, as `--lr` does."""
    option = getattr(error, "option_name", "")
    if not option.startswith("--"):
        return
    parameters = error.ctx.command.params if error.ctx else []
    takes_overrides = any("KEY=VALUE" in (parameter.metavar or "") for parameter in parameters)
    if not takes_overrides or any(option in parameter.opts for parameter in parameters):
        return
    keys = list(valid_keys())
    name = option.removeprefix("--").replace("-", "_")
    key = name if name in keys else likely_key(name, keys)
    if key and "." in key:  # The others are whole sections.
        raise ConfigError(f"there is no option {option}. A config key takes no dashes, so write {key}=VALUE") from error


def _name_values(command: Any, context: Any) -> None:
    for parameter in command.get_params(context):
        name = _value_name(parameter, context)
        if not isinstance(parameter, TyperOption):
            parameter.metavar = parameter.metavar or parameter.name.upper()
        parameter.display_type_rich = lambda ctx, name=name: name
    for subcommand in getattr(command, "commands", {}).values():
        _name_values(subcommand, context)


def _value_name(parameter: Any, context: Any) -> str | None:
    """The word that stands for an option's value. A flag has no value, and an argument is named already."""
    if not isinstance(parameter, TyperOption) or parameter.is_flag:
        return None
    shown = parameter.display_type(context)
    if "|" in shown:
        return shown.strip("<>")
    by_type = (name for prefix, name in _VALUE_NAMES.items() if shown.startswith(prefix))
    return parameter.metavar or next(by_type, str(parameter.name).upper())
