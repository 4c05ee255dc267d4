"""The loader: it owns the cursor, and counts only what it has handed to the training loop."""

import operator
import os
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, Self, Unpack

from msgspec.structs import replace

from tokenreel.errors import MismatchError, NotFoundError, UsageError
from tokenreel.order.timeline import Cursor
from tokenreel.store.snapshot import Info
from tokenreel.stream.chunks import POLL_SECONDS, Request, check_share
from tokenreel.stream.ordering import Ordering
from tokenreel.stream.plan import Plan
from tokenreel.stream.settings import Settings, SettingsArguments, make_settings
from tokenreel.stream.state import plan_fields, restore_state, save_state
from tokenreel.trainer import ranks
from tokenreel.trainer.batch import Batch, batches, converter
from tokenreel.trainer.connection import Connection
from tokenreel.trainer.summary import log_summary


class Loader:
    """Batches of one dataset, for one rank. docs/loader.md describes every argument.

    `dataset` is a folder, or with `server`, a name on that data server. `settings` is a `Settings`
    value or a YAML file, and keyword arguments such as `seq_len` override it.
    """

    def __init__(
        self,
        dataset: str | os.PathLike[str],
        *,
        server: str | None = None,
        settings: Settings | str | os.PathLike[str] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        micro_batch_size: int | None = None,
        max_steps: int | None = None,
        device: Any = None,
        timeout: float = 300,
        **overrides: Unpack[SettingsArguments],
    ) -> None:
        ranks.refuse_dataloader_worker()
        asked = make_settings(settings, overrides)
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
        }

        self._connection = Connection(self._dataset, server, timeout)
        self._finalizer = weakref.finalize(self, self._connection.close)
        self.info: Info = self._describe(timeout if asked.follow else 0)
        self._adopt(self._connection.backend.resolve(asked))
        self._pinned_now = asked.allow_unfinished
        self._started = False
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
        return self._batches(self._cursor.epoch)

    def forever(self) -> Iterator[Batch]:
        """Batches across epochs, until `max_steps` or until the sources are exhausted."""
        self._start()
        return self._batches(None)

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
        epoch, names = self._epoch if epoch is None else epoch, self._plan.names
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
        unmixed = replace(self.settings, temperature=None, schedule=())
        loaders = {}
        for pin, size in zip(self._plan.pins, self._ordering.sizes.tolist(), strict=True):
            alone = replace(
                unmixed,
                sources={pin.name: unmixed.named_sources.get(pin.name, pin.source)},
                weights={pin.name: 1},
                max_rows=unmixed.max_rows and size,
            )
            loaders[pin.name] = Loader(self._dataset, settings=alone, **self._arguments)
        return loaders

    def tokenizer_json(self) -> str:
        """The tokenizer's definition, for `tokenizers.Tokenizer.from_str`."""
        return self._connection.backend.tokenizer_json()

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

    def _describe(self, patience: float) -> Info:
        """A follower may well start before the builder has made the dataset."""
        deadline = time.monotonic() + patience
        while True:
            try:
                return self._connection.backend.describe()
            except NotFoundError:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(POLL_SECONDS)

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
        self._ready: Iterator[tuple[Batch, Cursor]] = iter(())

    def _start(self) -> None:
        self._connection.check()
        if not self._started:
            if (share := ranks.find_share(*self._given_share)) != self._share:
                raise UsageError(
                    f"this Loader was made as rank {self._share.rank} of {self._share.world_size}, "
                    f"but the process is now rank {share.rank} of {share.world_size}. Make it "
                    "after initializing torch.distributed."
                )
            plan = ranks.agree(self._plan, self._cursor, share, self._pinned_now)
            if plan is not self._plan:
                self._adopt(plan)
            if share.rank == 0:
                ordering = self._current_ordering()
                log_summary(
                    self._dataset, ordering, self._cursor.epoch, self._step, share.world_size
                )
        self._started, self._placed = True, False

    def _batches(self, epoch: int | None) -> Iterator[Batch]:
        while epoch in (None, self._cursor.epoch):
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


def _whole(name: str, value: Any, least: int = 0) -> int | None:
    if value is None:
        return None
    if not hasattr(value, "__index__") or not least <= value < 2**63:
        raise UsageError(f"{name} is {value!r}. Use a whole number, {least} or more.")
    return operator.index(value)
