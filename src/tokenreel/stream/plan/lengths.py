"""The rules of `max_seq_len`: which lengths a run may change to."""

import math

from tokenreel.errors import require
from tokenreel.stream.layouts import LAYOUTS
from tokenreel.stream.settings import MAX_PIECES, Settings

NEW_STAGE = (
    "A run can change its length only within the `max_seq_len` that it began with, in packed rows; "
    "otherwise tokens would repeat. "
    "Go on as a new stage, on the documents that this run has read least of: `tokenreel "
    'select DATASET --state RUN --where "tokens_read < tokens / 2" --out NEW`, and then `tokenreel '
    "train NEW --init-from RUN`, or your own trainer."
)


def check_settings(settings: Settings) -> None:
    if settings.max_seq_len:
        require(
            LAYOUTS[settings.layout].full_rows,
            f"the rows of layout={settings.layout!r} cannot be delivered in pieces, so leave out "
            f"`max_seq_len`. {NEW_STAGE}",
        )
        require(
            not settings.row_ids, "`row_ids` names rows of one length. Leave out `max_seq_len`."
        )
        check_length(settings, settings.seq_len)
    for change in settings.schedule:
        if change.seq_len:
            require(
                settings.max_seq_len or not LAYOUTS[settings.layout].full_rows,
                f"the schedule changes seq_len, so set max_seq_len to a multiple of every length, "
                f"such as {math.lcm(settings.seq_len, change.seq_len)}, before the run begins. "
                + NEW_STAGE,
            )
            check_length(settings, change.seq_len)


def check_length(settings: Settings, seq_len: int) -> None:
    """Refuse a length that a run cannot change to."""
    longest = settings.max_seq_len or 0
    require(longest, f"this run cannot change its seq_len. {NEW_STAGE}")
    require(seq_len <= longest, f"seq_len={seq_len} is above max_seq_len={longest}. {NEW_STAGE}")
    require(
        longest % seq_len == 0 and longest // seq_len <= MAX_PIECES,
        f"seq_len={seq_len} must divide max_seq_len={longest}, into at most {MAX_PIECES:,} pieces.",
    )
