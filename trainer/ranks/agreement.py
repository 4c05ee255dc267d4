"""Makes sure that all ranks read one run, and that none reads another's rows."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from tokenreel.errors import MismatchError, TokenreelError, require
from tokenreel.stream.plan.listed import list_hash
from tokenreel.trainer.position import Position
from tokenreel.trainer.ranks.find import Ranks
from tokenreel.values import digest, plain

if TYPE_CHECKING:
    from tokenreel.trainer.ranks.group import Group

T = TypeVar("T")

# Ranks may start far apart, as one compiles or loads a checkpoint. This is torch's own patience.
_START_SECONDS = 1800


class Agreement:
    """What the ranks have compared so far. Those that cannot be reached are taken on trust."""

    def __init__(self, ranks: Ranks, timeout: float, own_pins: bool) -> None:
        self._ranks = ranks
        self.timeout = timeout
        self.begun = False
        # The plan pins as much of an unfinished build as there was when this rank looked.
        self.own_pins = own_pins

    def begin(self, position: Position, batch_rows: int) -> None:
        """Just before the first batch, so that it covers any checkpoint loaded until then."""
        timeout = max(self.timeout, _START_SECONDS)
        self._compare(
            "ask for its first batch", timeout, position, {"micro_batch_size": batch_rows}
        )
        self.begun = True

    def on_amendment(self, position: Position, arguments: dict[str, Any]) -> None:
        self._compare("call amend()", self.timeout, position, arguments)

    def first_decides(self, decide: Callable[[], T]) -> T:
        """What `decide` gives or raises on the first rank, on all of them."""
        if not (group := self._ranks.group()):
            return decide()
        outcome: T | TokenreelError | None = None
        if group.member.rank == 0:
            try:
                outcome = decide()
            except TokenreelError as error:
                outcome = error
        outcome = group.from_first(outcome)
        if isinstance(outcome, TokenreelError):
            raise outcome
        assert outcome is not None
        return outcome

    def _compare(
        self, purpose: str, timeout: float, position: Position, more: dict[str, Any]
    ) -> None:
        if not (group := self._ranks.group()):
            require(
                not self.own_pins or self._ranks.share.world_size == 1,
                "with allow_unfinished=True, each rank may pin a different part of the build. "
                "Initialize torch.distributed, or give every rank one state_dict() to load.",
            )
            return
        group.meet(purpose, timeout)
        if self.own_pins:
            first = group.from_first(position.plan)
            if first.settings == position.plan.settings:
                position.adopt(first)
            self.own_pins = False
        self._check_same(group, _described(position) | more)

    def _check_same(self, group: "Group", mine: dict[str, Any]) -> None:
        # Thousands of ranks exchange a hash each. The details follow only if those differ.
        ranks, hashes = zip(*group.gather((self._ranks.share.rank, digest(mine))), strict=True)
        if len(set(hashes)) > 1:
            other = next(rank for rank, value in enumerate(hashes) if value != hashes[0])
            everyone = group.gather(mine if group.member.rank in (0, other) else {})
            ours, theirs = everyone[0], everyone[other]
            key = next(key for key in ours | theirs if ours.get(key) != theirs.get(key))
            raise MismatchError(
                f"ranks disagree: {key} is {ours.get(key)!r:.300} on rank 0 and "
                f"{theirs.get(key)!r:.300} on rank {other}. Give every rank the same data, "
                "settings, checkpoint and amendments."
            )
        if len(set(ranks)) < len(ranks):
            raise MismatchError(
                "two processes were given the same rank, so they would read the same rows. Leave "
                "out `rank` and `world_size` to take them from torch.distributed."
            )


def _described(position: Position) -> dict[str, Any]:
    """What must be the same on every rank. Paths need not be, so the data is known by its hash."""
    plan = position.plan
    settings: dict[str, Any] = plain(plan.settings)
    return settings | {
        "row_ids": list_hash(plan)[:12],
        "sources": digest(plan.names)[:12],
        "the data's digest": digest([(pin.digest, pin.build) for pin in plan.pins])[:12],
        "the phases' digest": digest(plan.phases)[:12],
        "max_steps": position.max_steps,
        "cursor": tuple(position.cursor),
    }
