"""Hands batches and steps to the training loop, and moves the position as it does."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator

from tokenreel.stream.plan.ordering import Ordering
from tokenreel.trainer.batch import Batch, register_with_jax
from tokenreel.trainer.batches import Batches
from tokenreel.trainer.devices import Device
from tokenreel.trainer.position import Position, Visit
from tokenreel.trainer.prefetch import Prefetcher
from tokenreel.trainer.ranks.agreement import Agreement
from tokenreel.trainer.ranks.find import Ranks
from tokenreel.trainer.reporting import Reporter
from tokenreel.trainer.step import Step, TargetCounter
from tokenreel.trainer.summary import log_summary


class Delivery:
    """A loader's moving parts. Its loops refer to it, so it is closed when they are gone too."""

    def __init__(
        self, position: Position, prefetcher: Prefetcher, ranks: Ranks, agreement: Agreement
    ) -> None:
        self.position = position
        self.prefetcher = prefetcher
        self.ranks = ranks
        self.agreement = agreement
        self.make: Callable[[Batches, int, int], Batch] = Batches.make
        self.trainer_steps: int | None = None  # the run's length, where a framework decides it
        self._open = contextlib.ExitStack()
        self._open.callback(prefetcher.close)
        self._reporting = False
        self.close = weakref.finalize(self, self._open.close)

    def batches(self, one_epoch: bool) -> Iterator[Batch]:
        self._check()
        return self._batches(one_epoch)

    def steps(self, one_epoch: bool) -> Iterator[Step]:
        self._check()
        return self._steps(one_epoch)

    def move(self, step: int) -> None:
        self.prefetcher.discard()
        self.position.move(step)

    def refit(self, ranks: Ranks, device: Device) -> None:
        """Go on from the same position, as one of other ranks or on another device."""
        self.ranks = ranks
        self.agreement = Agreement(ranks, self.agreement.timeout, self.agreement.own_pins)
        self.prefetcher.pace = self.prefetcher.pace._replace(share=ranks.share)
        self.prefetcher.device = device
        self.prefetcher.discard()

    def latest_ordering(self) -> Ordering:
        """With all that a followed build has committed by now."""
        position = self.position
        if position.ordering.plan.growing:
            position.learn(self.prefetcher.backend.resolve(position.plan).pins)
        return position.ordering

    def _check(self) -> None:
        """As a loop is made, and not when it is first advanced."""
        position = self.position
        self.prefetcher.check()
        self.ranks.check_unchanged()
        self.prefetcher.pace.check(position.ordering, position.step, position.max_steps)
        position.just_moved = False
        if "jax" in sys.modules:
            register_with_jax()

    def _begin(self) -> None:
        """Before the first batch: compare with the other ranks, and say what will be read."""
        if self.agreement.begun:
            return
        position = self.position
        self.agreement.begin(position, self.prefetcher.pace.batch_rows(position.global_batch_size))
        share = self.ranks.share
        backend = self.prefetcher.backend
        max_steps = self.trainer_steps if position.max_steps is None else position.max_steps
        if share.rank == 0:
            ordering = self.latest_ordering()
            log_summary(backend.dataset, ordering, position, share.world_size, max_steps)
        if (send := getattr(backend, "report", None)) and not self._reporting:  # a server's
            self._reporting = True
            self._open.callback(Reporter(send, position, self.prefetcher, max_steps).close)

    def _blocks(self, one_epoch: bool) -> Iterator[Batches]:
        """The block that has the position's step, again and again, until the loop is to end."""
        self._begin()
        position = self.position
        moves = None
        while True:
            if moves != position.moves:  # after a seek or a load, "this epoch" is the new one
                moves = position.moves
                epoch = position.cursor.epoch
                position.just_moved = False
            if one_epoch and position.cursor.epoch != epoch:
                return
            if not (batches := self.prefetcher.batches_at(position)):
                return
            yield batches

    def _batches(self, one_epoch: bool) -> Iterator[Batch]:
        position = self.position
        for batches in self._blocks(one_epoch):
            # The position moves last, so that a Ctrl-C or a full device loses no batch.
            batch = self.make(batches, position.step, position.handed)
            if batch.ends_step:
                position.end_step(batches.cursor_after(batch.step))
            else:
                position.hand_over()
            yield batch

    def _steps(self, one_epoch: bool) -> Iterator[Step]:
        position = self.position
        counter = TargetCounter(self.ranks, self.prefetcher.backend)
        for batches in self._blocks(one_epoch):
            number = position.step
            loss_tokens = counter.count(position, batches.loss_tokens(number))
            visit = position.begin_step()
            make = functools.partial(self._batch_of_step, batches, number, visit)
            yield Step(number, loss_tokens, self.ranks.share.world_size, batches.per_step, make)
            if position.visit == visit:  # the loop left some of its batches
                position.end_step()

    def _batch_of_step(self, batches: Batches, step: int, visit: Visit, place: int) -> Batch:
        """A step that was kept, or is gone through twice, does not move the position."""
        self.prefetcher.check()
        position = self.position
        batch = self.make(batches, step, place)
        if position.visit == visit and position.handed == place:
            if batch.ends_step:
                position.end_step()
            else:
                position.hand_over()
        return batch
