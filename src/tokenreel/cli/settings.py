"""Gives a command one flag for each of a run's settings."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tokenreel.errors import UsageError

# `schedule` and `row_ids` are lists, so they are set in the --settings file.
_FLAGS: dict[str, tuple[type, str]] = {
    "settings": (Path, "A YAML file of these settings. Flags override it."),
    "seq_len": (int, "The width of a row."),
    "global_batch_size": (int, "The rows in a step, over all ranks."),
    "seed": (int, "The seed of the order."),
    "split": (str, "train, validation or test."),
    "epoch_end": (str, "partial, drop or carry."),
    "layout": (str, "packed, documents or bestfit."),
    "shift": (bool, "Give targets in place of labels."),
    "document_mask": (bool, "Keep the documents in a row apart."),
    "flatten": (bool, "Join a batch's rows into one, without padding."),
    "pad_id": (int, "The id of padding."),
    "pad_multiple": (int, "Round a batch's width up to a multiple of this."),
    "crop": (int, "Drop a seeded prefix of up to this many tokens from each row."),
    "bucket_steps": (int, "Group rows by length within this many steps."),
    "shuffle": (str, "full, block, window, rotate or none."),
    "block_rows": (int, "The rows in a block or window."),
    "max_rows": (int, "Read a fixed subset of this many rows."),
    "sources": (str, "Such as prose,code or web=fineweb:default."),
    "weights": (str, "Such as prose=7,code=3."),
    "temperature": (float, "Weigh sources by size ** (1 / temperature)."),
    "on_exhausted": (str, "repeat, renormalize or stop."),
    "max_passes": (int, "The passes after which a source is exhausted."),
    "follow": (bool, "Read a dataset while it is built."),
    "allow_unfinished": (bool, "Read the part of a build that exists now."),
}


def with_settings(**defaults: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The command's first parameter receives `Settings`: `defaults`, then the file, then flags."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            from tokenreel.stream.settings import make_settings
            from tokenreel.values import read_mapping

            flags = {name: value for name in _FLAGS if (value := arguments.pop(name)) is not None}
            written = read_mapping(flags.pop("settings")) if "settings" in flags else {}
            for name, parse in (("sources", _sources), ("weights", _weights)):
                if name in flags:
                    flags[name] = parse(flags[name])
            command(make_settings(defaults | written, flags), **arguments)

        parameters = list(inspect.signature(command).parameters.values())[1:]
        for name, (kind, text) in _FLAGS.items():
            default = f" Default: {defaults[name]}." if name in defaults else ""
            annotation = Annotated[kind | None, Option(help=text + default)]  # type: ignore[valid-type]
            only = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, only, default=None, annotation=annotation))
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _sources(text: str) -> dict[str, str]:
    pairs = (item.strip().rpartition("=") for item in text.split(","))
    return _distinct("sources", [(alias or ref.rpartition(":")[2], ref) for alias, _, ref in pairs])


def _weights(text: str) -> dict[str, float]:
    try:
        pairs = [item.split("=") for item in text.split(",")]
        weights = [(name.strip(), float(weight)) for name, weight in pairs]
    except ValueError:
        raise UsageError(f"cannot read --weights {text}. Write it like prose=7,code=3.") from None
    return _distinct("weights", weights)


def _distinct(flag: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise UsageError(f"--{flag} has one name twice. Write each as NAME=..., with its own name.")
    return dict(pairs)
