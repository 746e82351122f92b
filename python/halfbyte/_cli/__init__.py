"""The command line: one module for each command. They import the engine only when they run."""

import sys
from importlib import import_module
from typing import Annotated

import typer

import halfbyte
from halfbyte._console import printed_logs, say
from halfbyte._interrupts import watched_interrupts

# Each names a module of this package that has a function `command`.
_COMMANDS = (
    "demo",
    "train",
    "sft",
    "distill",
    "generate",
    "eval",
    "plan",
    "export",
    "serve",
    "audit",
    "report",
    "simulate",
    "doctor",
)

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for _name in _COMMANDS:
    app.command(_name)(import_module(f"{__name__}.{_name}").command)
app.add_typer(import_module(f"{__name__}.bench").app, name="bench")


def _print_version(wanted: bool) -> None:
    if wanted:
        print("halfbyte", halfbyte.__version__)
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Reinforcement learning of language models in 4-bit floating point."""


def main() -> None:
    try:
        with printed_logs(), watched_interrupts(may_exit=True):
            app(prog_name="halfbyte")
    except halfbyte.InputError as error:
        say(f"error: {error}")
        sys.exit(2)
