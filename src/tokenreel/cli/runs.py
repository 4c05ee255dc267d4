"""plan and train."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tokenreel.cli.output import table
from tokenreel.cli.settings import with_settings
from tokenreel.extras import needs

if TYPE_CHECKING:
    from tokenreel.stream.settings import Settings

_MicroBatchSize = Annotated[
    int | None, Option(min=1, help="Rows in a batch; by default, all of a rank's rows in a step.")
]


@with_settings()
def plan(
    settings: "Settings",
    dataset: Annotated[str, Argument(metavar="DIR", help="The dataset's folder.")],
    max_steps: Annotated[
        int | None, Option(min=0, help="The run's length; by default, to its end or one epoch.")
    ] = None,
    world_size: Annotated[int, Option(min=1, help="The number of ranks.")] = 1,
    micro_batch_size: _MicroBatchSize = None,
    prepare: Annotated[bool, Option("--prepare", help="Only make the layout's indexes.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Forecast a run without reading its tokens."""
    from tokenreel.stream.catalog import Catalog
    from tokenreel.stream.forecast import forecast
    from tokenreel.stream.resolve import resolve
    from tokenreel.stream.selection import Selector
    from tokenreel.values import plain

    catalog = Catalog()
    selector = Selector(catalog, dataset, resolve(catalog, dataset, settings))
    if prepare:
        shards = selector.prepare()
        print(json.dumps({"indexes": shards}) if as_json else f"{shards:,} indexes are ready.")
        return
    run = forecast(selector, max_steps, world_size, micro_batch_size)
    if as_json:
        print(json.dumps(plain(run), indent=2))
        return
    header = ("source", "rows", "tokens", "passes", "runs out at step", "remainder tokens")
    print(table(header, [(name, *plain(source).values()) for name, source in run.sources.items()]))
    print(f"\n{run.steps:,} steps, {run.rows:,} rows, {run.tokens:,} tokens")
    print(f"{run.dropped_rows:,} rows dropped at the ends of epochs")
    for padding, case in (
        (run.padding_tokens, ""),
        (run.unbucketed_padding_tokens, " without bucketing"),
    ):
        if padding is not None:
            share = padding / max(padding + run.tokens, 1)
            print(f"{padding:,} tokens of padding{case} ({share:.2%})")


@with_settings(seq_len=256, global_batch_size=16, shift=True)
def train(
    settings: "Settings",
    dataset: Annotated[
        str, Argument(metavar="DATASET", help="A folder; with --server, a dataset's name.")
    ],
    out: Annotated[
        Path, Option(metavar="DIR", help="The run's folder. A checkpoint there resumes.")
    ],
    server: Annotated[str | None, Option(metavar="HOST:PORT", help="The data server.")] = None,
    timeout: Annotated[float, Option(help="Seconds to wait for data.")] = 300,
    max_steps: Annotated[int, Option(min=1, help="The run's length.")] = 1000,
    micro_batch_size: _MicroBatchSize = None,
    device: Annotated[str | None, Option(help="cpu or cuda; by default, cuda if present.")] = None,
    dim: Annotated[int, Option(min=2, help="The model's width.")] = 128,
    layers: Annotated[int, Option(min=1, help="The model's depth.")] = 2,
    heads: Annotated[int, Option(min=1, help="Attention heads.")] = 4,
    learning_rate: Annotated[float, Option(min=0, help="At its peak.")] = 3e-3,
    log_every: Annotated[int, Option(min=1, help="Steps between log lines.")] = 10,
    checkpoint_every: Annotated[int, Option(min=1, help="Steps between checkpoints.")] = 100,
    validate_every: Annotated[int, Option(min=1, help="Steps between validations.")] = 100,
    validation_rows: Annotated[int, Option(min=1, help="The most rows to validate on.")] = 256,
) -> None:
    """Train a small Llama-style model. For several ranks: torchrun ... -m tokenreel train."""
    arguments = dict(locals())
    with needs("train"):
        from tokenreel.trainer.reference import train as reference

    reference.train(arguments.pop("settings"), reference.Options(**arguments))
