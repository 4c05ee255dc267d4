"""Flags that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import option

from tokenreel.errors import UsageError
from tokenreel.parsing import parse_value, read_bytes, read_mapping
from tokenreel.stream.plan.sources import SourceRef
from tokenreel.stream.settings import DECLARED, Declared
from tokenreel.wording import suggest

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

scheduler = option(
    "--scheduler", metavar="tcp://HOST:PORT", help="Do the work on this Dask cluster."
)
folder = click.argument("folder", metavar="DIR", type=PATH)
as_json = option("--json", "as_json", is_flag=True, help="Print JSON.")
server = option(
    "--server", metavar="HOST:PORT,...", help="Data servers. Without, DATASET is a folder or a URL."
)
STATE_HELP = "A checkpoint's folder or file, or a loader's state as JSON."
state = option("--state", type=PATH, help=f"{STATE_HELP} It supplies the settings.")

_IF_UNSET = {  # for the settings whose default is no plain value
    "seq_len": "the state's",
    "global_batch_size": "the state's",
    "max_seq_len": "none",
    "pad_id": "the EOS",
    "shuffle": "full; window with --follow",
    "max_rows": "all",
    "sources": "all",
    "weights": "the recipe's, or by size",
    "temperature": "none",
    "schedule": "none",
    "max_passes": "no limit with repeat, or else 1",
}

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


def run_settings(**defaults: Any) -> _Decorator:
    """A flag for each setting. The command gets their values: defaults, the file, then flags."""
    flagged = {name: setting for name, setting in DECLARED.items() if setting.about.flag}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(settings: Path | None, **arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in flagged}
            flags = {name: value for name, value in given.items() if value is not None}
            for name, parse in _PARSERS.items():
                if name in flags:
                    flags[name] = parse(flags[name])
            merged = defaults | read_settings(settings) | flags
            if settings and "split" in flags:
                _warn_of_training_mix(merged, flags)
            command(settings=merged, **arguments)

        for name, setting in reversed(flagged.items()):
            _flag(name, setting, defaults.get(name))(run)
        text = "A YAML file of these settings. Flags override it."
        return option("--settings", type=Path, help=text)(run)

    return decorate


def _flag(name: str, setting: Declared, default: object) -> _Decorator:
    """Its own default is None, so that a flag which is not given overrides nothing."""
    word = name.replace("_", "-")
    flag = f"--{word}/--no-{word}" if setting.kind is bool else f"--{word}"
    default = setting.default if default is None else default
    if isinstance(default, bool):
        default = "on" if default else "off"
    if not isinstance(default, int | str):
        default = _IF_UNSET[name]
    choices = f"[{'|'.join(setting.choices)}]" if setting.choices else None
    text = f"{setting.about.help}  [default: {default}]"
    return option(flag, type=setting.kind, default=None, metavar=choices, help=text)


def check_run_is_named(state: Path | None, settings: dict[str, Any]) -> None:
    if not state and not settings.keys() >= {"seq_len", "global_batch_size"}:
        raise UsageError(
            "say which run this is about. Give --state with its checkpoint or folder, or for a new "
            "run, --seq-len and --global-batch-size."
        )


def read_settings(path: Path | None) -> dict[str, Any]:
    fields = read_mapping(path) if path else {}
    for key in fields.keys() - DECLARED.keys():
        raise UsageError(f"{path}: unknown key {key!r}. {suggest(key, DECLARED)}")
    return fields


def parse_sources(text: str) -> dict[str, str]:
    pairs = (item.strip().rpartition("=") for item in text.split(","))
    named = [(alias or SourceRef.parse(ref).source, ref) for alias, _, ref in pairs]
    return _distinct("sources", named)


def parse_weights(text: str) -> dict[str, float]:
    try:
        pairs = [item.split("=") for item in text.split(",")]
        weights = [(name.strip(), float(weight)) for name, weight in pairs]
    except ValueError:
        raise UsageError(f"cannot read --weights {text}. Write it like prose=7,code=3.") from None
    return _distinct("weights", weights)


def parse_schedule(text: str) -> Any:
    """A list of entries, or just one, given in place or in a file."""
    in_place = text.lstrip().startswith(("[", "{", "- "))
    entries = parse_value(text, "--schedule") if in_place else parse_value(read_bytes(text), text)
    if not isinstance(entries, list | dict):
        raise UsageError(f"{text} has no schedule. Write it like [{{step: 100, seq_len: 8192}}].")
    return [entries] if isinstance(entries, dict) else entries


_PARSERS = {"sources": parse_sources, "weights": parse_weights, "schedule": parse_schedule}


def _distinct(flag: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise UsageError(f"--{flag} has one name twice. Write each as NAME=..., with its own name.")
    return dict(pairs)


def _warn_of_training_mix(merged: dict[str, Any], flags: dict[str, Any]) -> None:
    from tokenreel.stream.plan.rules import make_settings
    from tokenreel.trainer.summary import warn_of_training_mix

    warn_of_training_mix(make_settings(merged, {}), flags)
