"""Which documents `select` keeps, and in what order, as one query."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated

import msgspec
import numpy as np

from tokenreel.arrays import Ints
from tokenreel.curate.documents import Documents, ShardDocuments
from tokenreel.curate.table import WHOLE_TABLE, Extra, quoted
from tokenreel.errors import require
from tokenreel.order.keys import derive, root_key
from tokenreel.order.permutation import permute
from tokenreel.values import Value


class Criteria(Value, frozen=True, omit_defaults=True):
    """The arguments of `select` that a new dataset records."""

    where: str | None = None
    fraction: float | None = None
    group_by: str | None = None
    order_by: str | None = None
    shuffle: bool = False
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**63 - 1)] = 0
    copy: bool = False

    def __post_init__(self) -> None:
        require(
            self.fraction is None or 0 < self.fraction <= 1,
            f"the fraction is {self.fraction}. Use a number above 0 and up to 1: 0.1 is a tenth.",
        )
        require(not (self.order_by and self.shuffle), "give --order-by or --shuffle, not both.")
        require(
            not (self.order_by or "").strip().isdecimal(),
            f"there is no column {self.order_by} to order by. Name one, such as `tokens`.",
        )
        for name in ("where", "group_by", "order_by"):
            sql = getattr(self, name)
            require(sql is None or sql.strip(), f"`{name}` is empty. Give SQL, or leave it out.")

    def sql(self, columns: Sequence[str], with_state: bool) -> str:
        """Its rows come by source and split. A user's SQL has its own line, for its comments."""
        selected = ["tokenreel_part", *map(quoted, columns)]
        order = ["tokenreel_part"]
        if self.group_by:
            selected.append(f"CAST((\n{self.group_by}\n) AS VARCHAR) AS tokenreel_group")
            order = ["tokenreel_group", "split"]
        if self.order_by or self.shuffle:
            order.append(f"\n{self.order_by or 'tokenreel_draw'}\n")
        return (
            f"SELECT {', '.join(selected)} FROM (SELECT * FROM {WHOLE_TABLE} AS documents WHERE"
            f"\n{self.where or 'true'}\n"
            f") AS documents WHERE tokenreel_kept{' AND NOT quarantined' if with_state else ''} "
            f"ORDER BY {', '.join(order)}, tokenreel_row"
        )

    def extra_columns(self, documents: Documents, excluded: Ints) -> Extra:
        """Those that `sql` uses. `excluded` are sorted rows."""

        def kept(own: ShardDocuments) -> Ints:
            source, split, _ = documents.parts[own.part]
            keep: Ints = excluded.searchsorted(own.rows) == excluded.searchsorted(own.rows + 1)
            if self.fraction and split == "train":  # the first of one permutation, so samples nest
                size = documents.arrays[own.part].documents
                places = permute(own.numbers, size, root_key(self.seed, "sample", source))
                keep &= places < math.ceil(Fraction(str(self.fraction)) * size)
            return keep

        def draw(own: ShardDocuments) -> Ints:
            key = root_key(self.seed, "order", documents.parts[own.part].source)
            return derive(key, own.numbers).view(np.int64)

        return {"tokenreel_kept": kept} | ({"tokenreel_draw": draw} if self.shuffle else {})
