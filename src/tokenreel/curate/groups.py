"""Names a source for each value of `--group-by`."""

import hashlib
import re

from tokenreel.values import NAME

_NULL = "_null"


def source_name(value: str | None) -> str:
    """The value itself if it can be one. Otherwise what it can keep of it, and a hash.

    >>> source_name("de"), source_name(None), source_name("C#"), source_name("_null")
    ('de', '_null', 'C-04022884', '_null-da09a63d')
    """
    if value is None:
        return _NULL
    if NAME.fullmatch(value) and value != _NULL:
        return value
    readable = "_".join(re.findall(r"[A-Za-z0-9_]+", value))[:80] or "_"
    return f"{readable}-{hashlib.sha256(value.encode()).hexdigest()[:8]}"
