"""The `tokenreel` command. Each subcommand imports what it needs only when it runs."""

import logging
import os
import sys
from typing import Annotated

import typer

import tokenreel
from tokenreel.cli import datasets, runs, services

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    datasets.build,
    datasets.info,
    datasets.verify,
    services.serve,
    services.builder,
    runs.plan,
    runs.train,
):
    app.command()(command)


def _version(asked: bool) -> None:
    if asked:
        print(tokenreel.__version__)
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Tokenize once, then stream exact, resumable batches to any number of trainers."""


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    log = logging.getLogger("tokenreel")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        app(prog_name="tokenreel")
    except (tokenreel.TokenreelError, OSError) as error:
        from tokenreel.values import printable

        sys.exit(f"error: {printable(str(error))}")
