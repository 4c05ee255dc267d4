"""Settings as a user would write them, for messages."""

import json
from typing import Any

from tokenreel.parsing import written_count
from tokenreel.values import plain

_FIRST_KEYS = ("step", "tokens")  # of a schedule's entry


def as_written(value: object) -> str:
    """Valid both as Python and as YAML, and without what was filled in.

    >>> print(as_written(({"weights": {"a": 1.0}, "step": None, "tokens": 9 * 10**12},)))
    [{"tokens": "9T", "weights": {"a": 1}}]
    """
    written = _tidied(plain(value))
    return json.dumps(written) if isinstance(written, dict | list) else repr(written)


def _tidied(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(_tidied, value))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, dict):
        return value
    if value and all(name == source for name, source in value.items()):
        return list(value)  # sources with no aliases
    if not value.keys() >= set(_FIRST_KEYS):
        return {key: _tidied(item) for key, item in value.items()}
    keys = (key for key in dict.fromkeys([*_FIRST_KEYS, *value]) if value[key] is not None)
    return {k: written_count(value[k]) if "tokens" in k else _tidied(value[k]) for k in keys}
