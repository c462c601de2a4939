"""Help pages that name what a user types, where Typer would show Python's types, such as `<bool>` and `<list[str]>`."""

from typing import Any

from typer.core import TyperGroup, TyperOption

_VALUE_NAMES = {"<int": "N", "<float": "NUMBER", "<path": "PATH"}


class ReadableHelp(TyperGroup):
    """The group of all commands. Typer has no option to hide a type, so this replaces the method that shows it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _name_values(self, ctx)
        return super().parse_args(ctx, args)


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
