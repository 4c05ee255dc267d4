"""Flags that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import option

from tokenreel.errors import UsageError

if TYPE_CHECKING:
    from tokenreel.wire.security import Security

FindSecurity = Callable[[], "Security"]


class _LocalPath(click.Path):
    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        if "://" in str(value):
            raise UsageError(
                f"{value} is not a folder or a file. Copy to and from a bucket with `tokenreel "
                "push` and `tokenreel pull`."
            )
        return super().convert(value, param, ctx)


PATH = _LocalPath(path_type=Path)
POSITIVE = click.IntRange(min=1)

workers = option("--workers", type=POSITIVE, help="Processes to use; one a core by default.")
micro_batch_size = option(
    "--micro-batch-size", type=POSITIVE, help="Rows in a batch; by default, a rank's whole step."
)

scheduler = option("--scheduler", metavar="tcp://HOST:PORT", help="Tokenize on this Dask cluster.")
folder = click.argument("folder", metavar="DIR", type=PATH)
as_json = option("--json", "as_json", is_flag=True, help="Print JSON.")
server = option(
    "--server", metavar="HOST:PORT,...", help="Data servers. Without, DATASET is a folder."
)
STATE_HELP = "A run's folder, a torch checkpoint, or a loader's state as JSON."
state = option("--state", type=PATH, help=f"{STATE_HELP} It supplies the settings.")

_Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def secured(command: Callable[..., None]) -> Callable[..., None]:
    """The token and TLS flags. The command gets `security`, which reads them when called."""

    @option("--token-file", type=PATH, help="Holds the token; or set TOKENREEL_TOKEN.")
    @option("--tls-cert", type=PATH, envvar="TOKENREEL_TLS_CERT", help="This end's certificate.")
    @option("--tls-key", type=PATH, envvar="TOKENREEL_TLS_KEY", help="That certificate's key.")
    @option("--tls-ca", type=PATH, envvar="TOKENREEL_TLS_CA", help="Vouches for the other end.")
    @functools.wraps(command)
    def run(token_file: Path | None, **arguments: Any) -> None:
        files = {name: arguments.pop(f"tls_{name}") for name in ("ca", "cert", "key")}

        def security() -> "Security":
            from tokenreel.wire.security import Security, Tls

            return Security.find(None, Tls(**files) if any(files.values()) else None, token_file)

        command(security=security, **arguments)

    return run


# `schedule` and `row_ids` are lists, so they are set in the --settings file.
_SETTINGS: dict[str, tuple[type, str]] = {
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


def run_settings(**defaults: Any) -> _Decorator:
    """A flag for each setting. The command gets their values: defaults, the file, then flags."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            flags = {key: value for key in _SETTINGS if (value := arguments.pop(key)) is not None}
            written = read_settings(None, None, flags.pop("settings", None))
            for key, parse in (("sources", parse_sources), ("weights", parse_weights)):
                if key in flags:
                    flags[key] = parse(flags[key])
            command(settings=defaults | written | flags, **arguments)

        for key, (kind, text) in reversed(_SETTINGS.items()):
            name = key.replace("_", "-")
            flag = f"--{name}/--no-{name}" if kind is bool else f"--{name}"
            default = f"  [default: {defaults[key]}]" if key in defaults else ""
            option(flag, type=kind, default=None, help=text + default)(run)
        return run

    return decorate


def read_settings(context: object, flag: object, path: Path | None) -> dict[str, Any]:
    from tokenreel.parsing import read_mapping
    from tokenreel.stream.settings import Settings
    from tokenreel.wording import suggest

    fields = read_mapping(path) if path else {}
    for key in fields.keys() - (known := set(Settings.__struct_fields__)):
        raise UsageError(f"{path}: unknown key {key!r}. {suggest(key, known)}")
    return fields


def parse_sources(text: str) -> dict[str, str]:
    pairs = (item.strip().rpartition("=") for item in text.split(","))
    return _distinct("sources", [(alias or ref.rpartition(":")[2], ref) for alias, _, ref in pairs])


def parse_weights(text: str) -> dict[str, float]:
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
