"""The loader: it owns the cursor, and counts only what it has handed to the training loop."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, Unpack

from msgspec.structs import replace

from tokenreel.errors import UsageError
from tokenreel.order.timeline import Cursor
from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.plan.plan import Phase, Plan
from tokenreel.stream.plan.rules import make_settings
from tokenreel.stream.plan.state import read_state
from tokenreel.stream.read.stream import Request
from tokenreel.stream.settings import Settings, SettingsArguments, batch_sizes
from tokenreel.trainer.arguments import whole
from tokenreel.trainer.backends import Backend, Embedded
from tokenreel.trainer.batch import Batch, Pace, batches
from tokenreel.trainer.devices import converter
from tokenreel.trainer.ranks import Ranks, misuse
from tokenreel.trainer.run import Run
from tokenreel.trainer.saved import find_state
from tokenreel.trainer.summary import log_summary
from tokenreel.wire.security import Security, Tls


class Loader(Run):
    """Batches of one dataset, for one rank. docs/loader.md describes every argument.

    `dataset` is a folder, or with `server`, a name on that data server. `settings` is a `Settings`
    value or a YAML file, and keyword arguments such as `seq_len` override it. `state` resumes a
    run, and supplies the settings if none are given.
    """

    def __init__(
        self,
        dataset: str | os.PathLike[str],
        *,
        server: str | Sequence[str] | None = None,
        settings: Settings | str | os.PathLike[str] | None = None,
        state: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        micro_batch_size: int | None = None,
        max_steps: int | None = None,
        device: Any = None,
        timeout: float = 300,
        token: str | None = None,
        tls: Tls | None = None,
        **overrides: Unpack[SettingsArguments],
    ) -> None:
        ranks = Ranks(whole("rank", rank), whole("world_size", world_size, 1), group)
        if isinstance(state, str | os.PathLike):
            state = find_state(state).state
        saved = None if state is None else read_state(state)[0]
        asked = make_settings(saved.settings if saved and not settings else settings, overrides)
        if not isinstance(dataset, str | os.PathLike):
            raise UsageError(f"dataset is {dataset!r}. Give a folder, or a name on a server.")
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise UsageError(f"timeout is {timeout!r}. Use a number of seconds above zero.")
        self._dataset, self._convert = os.fspath(dataset), converter(device)
        self._micro_batch_size = whole("micro_batch_size", micro_batch_size, 1)
        if not saved:  # a ramp's earlier sizes may be behind the checkpoint that is to come
            ranks.share.check_readable(asked, batch_sizes(asked)[-1], self._micro_batch_size)
        self._arguments: dict[str, Any] = {
            "server": server,
            "rank": ranks.share.rank,
            "world_size": ranks.share.world_size,
            "group": group,
            "micro_batch_size": micro_batch_size,
            "max_steps": max_steps,
            "device": device,
            "timeout": timeout,
            "token": token,
            "tls": tls,
        }

        backend: Backend = Embedded(self._dataset)
        if server is not None:
            from tokenreel.trainer.remote import Remote

            security = Security.find(token, tls)
            backend = Remote(self._dataset, server, security, ranks.share.rank, timeout)
        self._agreed, self._moves = False, 0
        basis = saved if saved and saved.settings == asked else asked
        super().__init__(backend, basis, ranks, (whole("max_steps", max_steps), timeout))
        if state is not None:
            self.load_state_dict(state)
        self.info = backend.describe(self._plan)

    @property
    def epoch_rows(self) -> int:
        """The rows that the whole of this epoch delivers, over all ranks and without fillers."""
        steps = self._epoch_steps(self._epoch)
        return self._ordering.timeline.rows(steps)

    @property
    def micro_batches(self) -> int:
        """The batches that each rank gets in the step at `cursor`."""
        return self._pace(self._step)[1]

    def __len__(self) -> int:
        """The batches that the whole of this epoch yields on each rank."""
        steps = self._epoch_steps(self._epoch)
        runs = self._ordering.timeline.delivered(steps)
        return sum(len(run) * self._pace(run.start)[1] for run in runs)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        """The rest of this epoch. A held-out split starts again, unless just sought or loaded."""
        if self._restarts:
            self._move(0)
        self._start()
        return self._batches(one_epoch=True)

    def forever(self) -> Iterator[Batch]:
        """Batches across epochs, until `max_steps` or until the sources are exhausted."""
        self._start()
        return self._batches(one_epoch=False)

    def by_source(self) -> dict[str, "Loader"]:
        """A loader for each source alone. With `max_rows`, each reads its part of that subset."""
        if self.settings.row_ids:
            raise UsageError("`row_ids` fixes one order, so it cannot be divided by source.")
        unmixed = replace(self.settings, temperature=None, schedule=(), epoch_end="partial")
        quarantined = sorted({ref for phase in self._plan.phases for ref in phase.quarantine})
        loaders = {}
        for pin, size in zip(self._plan.pins, self._ordering.sizes.tolist(), strict=True):
            alone = replace(
                unmixed,
                global_batch_size=self.global_batch_size,
                sources={pin.name: str(pin.reference)},
                weights={pin.name: 1},
                max_rows=unmixed.max_rows and size,
            )
            loader = loaders[pin.name] = Loader(self._dataset, settings=alone, **self._arguments)
            own = tuple(ref for ref in quarantined if ref.source == pin.name)
            loader._adopt(Plan(loader.settings, (pin,), (Phase(weights=(1,), quarantine=own),)))
        return loaders

    def __reduce__(self) -> NoReturn:
        raise misuse("as a copy or a pickle (to checkpoint it, save its state_dict())")

    def __getitem__(self, index: object) -> NoReturn:
        raise misuse("as a DataLoader's dataset (for that, use open_dataset(...).rows())")

    @property
    def _restarts(self) -> bool:
        return self.settings.split != "train" and not self._placed

    @property
    def _epoch(self) -> int:
        return 0 if self._restarts else self._cursor.epoch

    def _pace(self, step: int) -> tuple[int, int]:
        """The rows in each of a step's micro-batches, and how many of those there are."""
        rows = -(-self._ordering.timeline.batch_size(step) // self._ranks.share.world_size)
        micro = self._micro_batch_size or rows
        return micro, -(-rows // micro)

    def _check_pace(self, ordering: Ordering, step: int) -> None:
        for size in sorted(ordering.batch_sizes(step, self._max_steps)):
            self._ranks.share.check_readable(self.settings, size, self._micro_batch_size)

    def _move(self, step: int) -> None:
        super()._move(step)
        self._placed = True
        self._moves += 1

    def _place(self, step: int) -> None:
        super()._place(step)
        self._ready: Iterator[tuple[Batch, Cursor]] = iter(())

    def _start(self) -> None:
        self._connection.check()
        self._ranks.check_unchanged()
        self._check_pace(self._ordering, self._step)
        self._placed = False

    def _begin(self) -> None:
        """Just before the first batch, so that it covers any checkpoint loaded until then."""
        self._agree({"micro_batch_size": self._pace(self._step)[0]})
        if (share := self._ranks.share).rank == 0:
            ordering = self._current_ordering()
            log_summary(self._dataset, ordering, self._cursor.epoch, self._step, share.world_size)
        self._agreed = True

    def _batches(self, one_epoch: bool) -> Iterator[Batch]:
        if not self._agreed:
            self._begin()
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
                self._connection.stop_reading()
                self._ready, self._handed = iter(()), 0
                raise
            if ready:
                batch, self._cursor = ready
                self._handed += 1
                if batch.ends_step:
                    self._step, self._handed = self._ordering.timeline.unskipped(batch.step + 1), 0
                yield batch
            elif not self._read():
                return

    def _read(self) -> bool:
        """Make the next block's batches ready, if the run has one."""
        share, plan = self._ranks.share, self._plan
        request = Request(self._dataset, plan, self._cursor, share, self._max_steps)
        if not (block := self._connection.next_block(request)):
            return False
        self._ready = batches(block, plan, Pace(*self._pace(block.steps.first)), self._convert)
        if self._handed:  # the run was amended in the middle of this step
            self._ready = itertools.islice(self._ready, self._handed, None)
        return True
