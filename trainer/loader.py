"""The loader: it owns the cursor, and counts only what it has handed to the training loop."""

import logging
import operator
import os
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self, Unpack

from msgspec.structs import replace

from tokenreel.errors import MismatchError, UsageError
from tokenreel.order.timeline import Cursor
from tokenreel.store.snapshot import Info
from tokenreel.stream.chunks import POLL_SECONDS, Request, check_share
from tokenreel.stream.ordering import Ordering
from tokenreel.stream.plan import Phase, Plan
from tokenreel.stream.settings import Settings, SettingsArguments, make_settings
from tokenreel.stream.state import plan_fields, restore_state, save_state
from tokenreel.trainer import ranks
from tokenreel.trainer.backends import Backend, Embedded
from tokenreel.trainer.batch import Batch, batches, converter
from tokenreel.trainer.connection import Connection
from tokenreel.trainer.summary import log_summary
from tokenreel.wire.security import Security, Tls


class Loader:
    """Batches of one dataset, for one rank. docs/loader.md describes every argument.

    `dataset` is a folder, or with `server`, a name on that data server. `settings` is a `Settings`
    value or a YAML file, and keyword arguments such as `seq_len` override it.
    """

    def __init__(
        self,
        dataset: str | os.PathLike[str],
        *,
        server: str | Sequence[str] | None = None,
        settings: Settings | str | os.PathLike[str] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        micro_batch_size: int | None = None,
        max_steps: int | None = None,
        device: Any = None,
        timeout: float = 300,
        token: str | None = None,
        tls: Tls | None = None,
        **overrides: Unpack[SettingsArguments],
    ) -> None:
        ranks.refuse_dataloader_worker()
        asked = make_settings(settings, overrides)
        if not isinstance(dataset, str | os.PathLike):
            raise UsageError(f"dataset is {dataset!r}. Give a folder, or a name on a server.")
        self._dataset = os.fspath(dataset)
        self._given_share = _whole("rank", rank), _whole("world_size", world_size, 1)
        self._share = ranks.find_share(*self._given_share)
        check_share(asked, self._share)
        micro_batch_size = _whole("micro_batch_size", micro_batch_size, 1)
        self._micro_batch_size = self._share.micro_batch(asked.global_batch_size, micro_batch_size)
        self._per_step = asked.global_batch_size // self._share.world_size // self._micro_batch_size
        self._max_steps = _whole("max_steps", max_steps)
        self._convert = converter(device)
        self._arguments: dict[str, Any] = {
            "server": server,
            "rank": self._share.rank,
            "world_size": self._share.world_size,
            "micro_batch_size": micro_batch_size,
            "max_steps": max_steps,
            "device": device,
            "timeout": timeout,
            "token": token,
            "tls": tls,
        }

        if not isinstance(timeout, int | float) or not timeout > 0:
            raise UsageError(f"timeout is {timeout!r}. Use a number of seconds above zero.")
        backend: Backend = Embedded(self._dataset)
        if server is not None:
            from tokenreel.trainer.remote import Remote

            security = Security.find(token, tls)
            backend = Remote(self._dataset, server, security, self._share.rank, timeout)
        self._connection = Connection(backend, timeout)
        self._finalizer = weakref.finalize(self, self._connection.close)
        self._adopt(_resolve(backend, asked, timeout))
        self.info: Info = backend.describe(self._plan)
        self._pinned_now = asked.allow_unfinished
        self._agreed, self._moves = False, 0
        self._move(Cursor(asked.seed, 0, 0), 0)

    @property
    def settings(self) -> Settings:
        return self._plan.settings

    @property
    def sources(self) -> list[str]:
        """The names of the sources that this run reads."""
        return self._plan.names

    @property
    def cursor(self) -> Cursor:
        """Where the next step starts; in the middle of a step, where that one did."""
        return self._cursor

    @property
    def step(self) -> int:
        """The number of the step at `cursor`."""
        return self._step

    @property
    def finished(self) -> bool:
        """No step is left: `max_steps` is reached, or the sources are known to be exhausted."""
        ordering = self._ordering
        exhausted = not ordering.plan.growing and self._step >= ordering.ready_steps
        return exhausted or (self._max_steps is not None and self._step >= self._max_steps)

    @property
    def epoch_rows(self) -> int:
        """The rows that the whole of this epoch delivers, over all ranks and without fillers."""
        steps = self._epoch_steps(self._epoch)
        return self._ordering.timeline.rows(steps)

    def __len__(self) -> int:
        """The batches that the whole of this epoch yields on each rank."""
        return len(self._epoch_steps(self._epoch)) * self._per_step

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        """The rest of this epoch. A held-out split starts again, unless just sought or loaded."""
        if self._restarts:
            self._move(Cursor(self._cursor.seed, 0, 0), 0)
        self._start()
        return self._batches(one_epoch=True)

    def forever(self) -> Iterator[Batch]:
        """Batches across epochs, until `max_steps` or until the sources are exhausted."""
        self._start()
        return self._batches(one_epoch=False)

    def state_dict(self) -> dict[str, Any]:
        """Plain values, the same on every rank."""
        return save_state(self._plan_fields, self._cursor)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume at any world size. Changed data or settings are refused, and change nothing."""
        plan, cursor = restore_state(state, self._plan)
        try:
            ordering = Ordering(self._connection.backend.resolve(plan))
        except MismatchError as error:
            raise MismatchError(f"cannot resume: {error}") from None
        step = ordering.step_at(cursor)
        self._adopt(plan)
        self._ordering, self._pinned_now = ordering, False
        self._move(ordering.cursor_at(cursor.seed, step), step)

    def seek(
        self, *, epoch: int | None = None, offset: int | None = None, step: int | None = None
    ) -> None:
        """Go to a step, by its number or by the epoch (this one by default) and offset."""
        if (step is None) == (epoch is None and offset is None):
            raise UsageError("seek needs either `step`, or `epoch` and `offset`.")
        seed, ordering = self._cursor.seed, self._current_ordering()
        number = _whole("step", step)
        if number is None:
            within = self._epoch if epoch is None else _whole("epoch", epoch) or 0
            number = ordering.step_at(Cursor(seed, within, _whole("offset", offset) or 0))
        self._move(ordering.cursor_at(seed, number), number)

    def row_ids(self, epoch: int | None = None) -> Iterator[tuple[str, int]]:
        """The (source, id) of each row that an epoch delivers, in order, over all ranks."""
        epoch, names = (
            self._epoch if epoch is None else _whole("epoch", epoch) or 0,
            self._plan.names,
        )
        self._epoch_steps(epoch)
        blocks = self._connection.backend.epoch_rows(self._plan, epoch, self._max_steps)
        return (
            (names[source], row_id)
            for sources, ids in blocks
            for source, row_id in zip(sources.tolist(), ids.tolist(), strict=True)
        )

    def by_source(self) -> dict[str, "Loader"]:
        """A loader for each source alone. With `max_rows`, each reads its part of that subset."""
        if self.settings.row_ids:
            raise UsageError("`row_ids` fixes one order, so it cannot be divided by source.")
        unmixed = replace(self.settings, temperature=None, schedule=(), epoch_end="partial")
        loaders = {}
        for pin, size in zip(self._plan.pins, self._ordering.sizes.tolist(), strict=True):
            alone = replace(
                unmixed,
                sources={pin.name: unmixed.named_sources.get(pin.name, pin.source)},
                weights={pin.name: 1},
                max_rows=unmixed.max_rows and size,
            )
            loader = loaders[pin.name] = Loader(self._dataset, settings=alone, **self._arguments)
            loader._adopt(Plan(loader.settings, (pin,), (Phase(weights=(1,)),)))  # the same shards
        return loaders

    def tokenizer_json(self) -> str:
        """The tokenizer's definition, for `tokenizers.Tokenizer.from_str`."""
        return self._connection.backend.tokenizer_json(self.info.tokenizer_sha256)

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise ranks.misuse("as a copy or a pickle (to checkpoint it, save its state_dict())")

    def __getitem__(self, index: object) -> NoReturn:
        raise ranks.misuse("as a DataLoader's dataset (for that, use open_dataset(...).rows())")

    def _adopt(self, plan: Plan) -> None:
        self._plan, self._plan_fields, self._ordering = plan, plan_fields(plan), Ordering(plan)

    def _current_ordering(self) -> Ordering:
        if self._ordering.plan.growing:
            self._ordering = Ordering(self._connection.backend.resolve(self._plan))
        return self._ordering

    def _epoch_steps(self, epoch: int) -> range:
        return self._current_ordering().epoch_steps(epoch, self._max_steps)

    @property
    def _restarts(self) -> bool:
        return self.settings.split != "train" and not self._placed

    @property
    def _epoch(self) -> int:
        return 0 if self._restarts else self._cursor.epoch

    def _move(self, cursor: Cursor, step: int) -> None:
        self._connection.stop_reading()
        self._cursor, self._step, self._placed = cursor, step, True
        self._moves += 1
        self._ready: Iterator[tuple[Batch, Cursor]] = iter(())

    def _start(self) -> None:
        self._connection.check()
        if (share := ranks.find_share(*self._given_share)) != self._share:
            raise UsageError(
                f"this Loader was made as rank {self._share.rank} of {self._share.world_size}, but "
                f"the process is now rank {share.rank} of {share.world_size}. Make it after "
                "initializing torch.distributed."
            )
        self._placed = False

    def _agree(self) -> None:
        """Just before the first batch, so that it covers any checkpoint loaded until then."""
        pace = {"micro_batch_size": self._micro_batch_size, "max_steps": self._max_steps}
        own = pace | {"cursor": tuple(self._cursor)}
        plan = ranks.agree(self._plan, own, self._share, self._pinned_now)
        if plan is not self._plan:
            self._adopt(plan)
        if self._share.rank == 0:
            ordering, ranks_count = self._current_ordering(), self._share.world_size
            log_summary(self._dataset, ordering, self._cursor.epoch, self._step, ranks_count)
        self._agreed = True

    def _batches(self, one_epoch: bool) -> Iterator[Batch]:
        if not self._agreed:
            self._agree()
        moves = None
        while True:
            if moves != self._moves:  # after a seek or a load, "this epoch" is the new one
                moves, epoch, self._placed = self._moves, self._cursor.epoch, False
            if one_epoch and self._cursor.epoch != epoch:
                return
            self._connection.check()
            try:
                ready = next(self._ready, None)
            except BaseException:  # Ctrl-C, or no memory on the device: read the step again
                self._move(self._cursor, self._step)
                raise
            if ready:
                batch, self._cursor = ready
                self._step = batch.step + batch.ends_step
                yield batch
                continue
            request = Request(self._dataset, self._plan, self._cursor, self._share, self._max_steps)
            if not (chunk := self._connection.next_chunk(request)):
                return
            self._ready = batches(
                chunk, self._plan, self._micro_batch_size, self._per_step, self._convert
            )


def _resolve(backend: Backend, settings: Settings, timeout: float) -> Plan:
    """A follower may well start before the builder has made the dataset."""
    deadline, said = time.monotonic() + timeout, False
    while settings.follow and not backend.exists() and time.monotonic() < deadline:
        if not said:
            logging.getLogger("tokenreel").warning(
                "waiting up to %g s for the dataset to appear", timeout
            )
        said = True
        time.sleep(POLL_SECONDS)
    return backend.resolve(settings)


def _whole(name: str, value: Any, least: int = 0) -> int | None:
    if value is None:
        return None
    if not hasattr(value, "__index__") or not least <= value < 2**63:
        raise UsageError(f"{name} is {value!r}. Use a whole number, {least} or more.")
    return operator.index(value)
