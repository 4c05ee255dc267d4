"""The `tokenreel` command. Each subcommand imports what it needs only when it runs."""

import atexit
import gc
import io
import logging
import os
import sys

import click

from tokenreel.cli import building, curating, datasets, moving, runs, services, status, steering
from tokenreel.cli.help import Commands
from tokenreel.errors import TokenreelError


@click.group(
    cls=Commands,
    sections={
        "Make a dataset": [building.build, building.rollback, moving.import_files, curating.select],
        "Look into a dataset": [
            datasets.ls,
            datasets.info,
            curating.query,
            curating.search,
            datasets.verify,
        ],
        "Move or update a dataset": [moving.push, moving.pull, moving.export, datasets.upgrade],
        "Run the services": [services.serve, services.builder, status.status],
        "Plan and train": [runs.plan, runs.train],
        "Look into a run, or change it": [
            steering.explain,
            steering.locate,
            steering.digest,
            steering.history,
            steering.amend,
        ],
    },
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="tokenreel", message="%(version)s")
def tokenreel() -> None:
    """Tokenize once, then stream exact, resumable batches to any number of trainers."""


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if "train" not in sys.argv[1:2]:  # numpy would start a thread for each core, to no purpose
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # imports make many objects, and few cycles
    atexit.register(gc.freeze)  # nor is there a need to look for them on the way out
    if isinstance(sys.stdout, io.TextIOWrapper):  # a corpus has more than any locale can show
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("tokenreel")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        tokenreel(prog_name="tokenreel")
    except (TokenreelError, OSError) as error:
        from tokenreel.wording import printable

        sys.exit(f"error: {printable(str(error))}")
