"""click keeps the last value of a flag that is given twice. This refuses to lose the first."""

from __future__ import annotations

from collections.abc import Sequence

import click


def refuse_lost_values(command: click.Command, arguments: Sequence[str], context: click.Context) -> None:
    """`arguments` are those after the command's name. Any other mistake is left for the real parsing to report."""
    if isinstance(command, click.Group):
        names_a_command = arguments and not arguments[0].startswith("-")
        if names_a_command and (chosen := command.get_command(context, arguments[0])):
            refuse_lost_values(chosen, arguments[1:], context)
        return
    options = [each for each in command.params if isinstance(each, click.Option)]
    single = {each.name: each for each in options if not (each.is_flag or each.multiple)}
    collecting = [click.Option([*each.opts, each.name or ""], multiple=True) for each in single.values()]
    twin = click.Command(command.name, params=[*collecting, *(each for each in options if each.name not in single)])
    lenient = click.Context(twin, ignore_unknown_options=True, resilient_parsing=True)
    given, _, _ = twin.make_parser(lenient).parse_args(list(arguments))
    for name, values in given.items():
        if name in single and len(set(values)) > 1:
            first, second, *_ = dict.fromkeys(values)
            raise click.UsageError(f"{single[name].opts[0]} takes one value, but is given {first} and {second}.")
