"""Reads what was typed into a form. A mistake names its field by the label that the user sees."""

import re
from collections.abc import Mapping

from tokenreel.errors import UsageError

Fields = Mapping[str, str]

_WHOLE = re.compile(r"[0-9]{1,18}|[0-9]{1,3}(,[0-9]{3}){1,5}")


def whole_number(text: str, label: str, least: int = 0) -> int | None:
    """None if it was left empty. Commas may only part thousands, as the page prints them.

    >>> whole_number(" 41,207 ", "Step"), whole_number("", "Step")
    (41207, None)
    """
    if not (text := text.strip()):
        return None
    if not _WHOLE.fullmatch(text) or (number := int(text.replace(",", ""))) < least:
        raise UsageError(f"“{label}” is {text!r}. Give a whole number, {least} or more.")
    return number
