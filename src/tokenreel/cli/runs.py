"""plan and train."""

import contextlib
import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from click import FloatRange, IntRange, argument, option

from tokenreel.cli import options
from tokenreel.cli.help import command
from tokenreel.cli.options import POSITIVE
from tokenreel.cli.output import table
from tokenreel.errors import require
from tokenreel.extras import needs
from tokenreel.stream.settings import Settings
from tokenreel.wording import size

if TYPE_CHECKING:
    from tokenreel.stream.inspect.forecast import Forecast, ForecastQuery
    from tokenreel.stream.plan.plan import Plan

_TIMEOUT = 60


@command("data/corpus --seq-len 2048 --global-batch-size 256 --max-steps 50000")
@argument("dataset")
@options.server
@option("--max-steps", type=POSITIVE, help="The run's length; by default, to its end or one epoch.")
@option("--world-size", type=POSITIVE, default=1, help="The number of ranks.")
@options.micro_batch_size
@option("--cache-size", help="Also forecast what a server with this cache fetches from a bucket.")
@option("--prepare", is_flag=True, help="Only make the layout's indexes.")
@options.scheduler
@options.as_json
@options.state
@options.secured
@options.run_settings()
def plan(
    dataset: str,
    server: str | None,
    security: options.FindSecurity,
    settings: dict[str, Any],
    state: Path | None,
    max_steps: int | None,
    world_size: int,
    micro_batch_size: int | None,
    cache_size: str | None,
    prepare: bool,
    scheduler: str | None,
    as_json: bool,
) -> None:
    """Forecast a run without reading its tokens."""
    from tokenreel.scheduler import running
    from tokenreel.store.catalog import Catalog
    from tokenreel.store.remote.cache import cache_in
    from tokenreel.stream.bound import Binder
    from tokenreel.stream.inspect.forecast import ForecastQuery, forecast
    from tokenreel.stream.plan.homes import resolve_again
    from tokenreel.stream.plan.plan import Plan
    from tokenreel.stream.plan.preparing import prepare_indexes
    from tokenreel.stream.plan.resolve import resolve
    from tokenreel.stream.plan.rules import make_settings
    from tokenreel.stream.plan.state import basis_for, read_state, restore_state
    from tokenreel.stream.read.traffic import bucket_cache, traffic
    from tokenreel.trainer.saved.states import find_state
    from tokenreel.values import plain

    options.check_run_is_named(state, settings)
    catalog = Catalog()
    saved = find_state(state).state if state else None
    earlier = read_state(saved)[0] if saved else None
    asked = make_settings(earlier.settings if earlier else None, settings)
    basis = basis_for(asked, earlier)
    require(prepare or not scheduler, "--scheduler is for --prepare. Give both, or neither.")
    if server:
        require(
            not (prepare or cache_size),
            "--prepare and --cache-size need the dataset's folder or URL. Leave out --server.",
        )
        query = ForecastQuery(max_steps, world_size, micro_batch_size)
        run = _served_forecast(dataset, server, security, asked, saved, earlier, query)
        if as_json:
            print(json.dumps(plain(run), indent=2))
        else:
            _show(run)
        return

    def prepare_for(run: Settings | Plan) -> None:
        if prepare:
            with running(scheduler) as submit:
                prepare_indexes(catalog, dataset, run, submit)

    def afresh(asked: Settings) -> Plan:
        prepare_for(asked)
        return resolve(catalog, dataset, asked)

    if isinstance(basis, Settings):
        beside = partial(catalog.beside, dataset)
        basis = resolve_again(basis, afresh, beside) if saved else afresh(basis)
    else:
        prepare_for(basis)
    if saved:
        basis = restore_state(saved, basis)[0]
    bound = Binder(catalog).bind(dataset, basis)
    if prepare:
        shards = len(bound.array.shards) if bound.layout.needs_boundaries else 0
        print(json.dumps({"indexes": shards}) if as_json else f"{shards:,} indexes are ready.")
        return
    run = forecast(bound, max_steps, world_size, micro_batch_size)
    cache = cache_in(Path(), cache_size) if cache_size else bucket_cache(bound)
    bucket = traffic(bound, cache, run.rows) if cache else None
    if as_json:
        print(json.dumps(plain(run) | ({"bucket": plain(bucket)} if bucket else {}), indent=2))
        return
    _show(run)
    if cache and bucket:
        way = "shards go through the cache" if bucket.cached else "rows are read by range"
        print(
            f"from a bucket, with one cache of {size(cache.limit)}, {way}: about "
            f"{bucket.requests:,} requests for {size(bucket.bytes)}"
        )


def _served_forecast(
    dataset: str,
    server: str,
    security: options.FindSecurity,
    asked: Settings,
    saved: Any,
    earlier: "Plan | None",
    query: "ForecastQuery",
) -> "Forecast":
    from tokenreel.stream.plan.state import restore_state
    from tokenreel.trainer.backends.remote import Remote
    from tokenreel.trainer.opening import first_plan

    with contextlib.closing(Remote(dataset, server, security(), 0, _TIMEOUT)) as backend:
        plan = first_plan(backend, asked, earlier, _TIMEOUT)
        forecast: Forecast = backend.ask(restore_state(saved, plan)[0] if saved else plan, query)
    return forecast


def _show(run: "Forecast") -> None:
    from tokenreel.values import plain

    header = (
        "source",
        "rows",
        "tokens",
        "passes",
        "runs out at step",
        "remainder tokens",
        "loss tokens",
    )
    print(table(header, [(name, *plain(source).values()) for name, source in run.sources.items()]))
    print(f"\n{run.steps:,} steps, {run.rows:,} rows, {run.tokens:,} tokens")
    print("; ".join([f"{run.loss_tokens:,} tokens carry loss", *run.loss_notes]))
    print(f"{run.dropped_rows:,} rows dropped at the ends of epochs")
    if run.skipped_steps:
        print(f"{run.skipped_steps:,} of the steps are skipped, and their rows are not counted")
    for padding, case in (
        (run.padding_tokens, ""),
        (run.unbucketed_padding_tokens, " without bucketing"),
    ):
        if padding is not None:
            share = padding / max(padding + run.tokens, 1)
            print(f"{padding:,} tokens of padding{case} ({share:.2%})")


@command("data/corpus --max-steps 200 --out runs/a", context_settings={"show_default": True})
@argument("dataset")
@option("--out", type=options.PATH, required=True, help="The run's folder; a checkpoint resumes.")
@options.server
@option("--timeout", default=300.0, help="Seconds to wait for data.")
@option("--max-steps", type=POSITIVE, default=1000, help="The run's length.")
@options.micro_batch_size
@option("--device", help="cpu or cuda; by default, cuda if there is one.")
@option("--dim", type=POSITIVE, default=128, help="The model's width.")
@option("--layers", type=POSITIVE, default=2, help="The model's depth.")
@option("--heads", type=POSITIVE, default=4, help="Attention heads.")
@option("--learning-rate", type=FloatRange(min=0), default=3e-3, help="At its peak.")
@option("--log-every", type=POSITIVE, default=10, help="Steps between log lines.")
@option("--checkpoint-every", type=POSITIVE, default=100, help="Steps between checkpoints.")
@option("--keep-checkpoints", type=IntRange(min=0), default=3, help="In OUT/checkpoints.")
@option("--init-from", type=options.PATH, help="Start a new run from this run's weights.")
@option("--validate-every", type=POSITIVE, default=100, help="Steps between validations.")
@option("--validation-rows", type=POSITIVE, default=256, help="The most rows to validate on.")
@options.secured
@options.run_settings(seq_len=256, global_batch_size=16)
def train(settings: dict[str, Any], security: options.FindSecurity, **arguments: Any) -> None:
    """Train a small Llama-style model. For several ranks: torchrun ... -m tokenreel train."""
    from tokenreel.stream.plan.rules import make_settings

    checked = make_settings(settings, {})
    with needs("train"):
        from tokenreel.trainer.reference import train as reference

    reference.train(checked, reference.Options(security=security(), **arguments))
