"""The loader: a position in a run, a backend, a prefetcher, and the ranks' agreement."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self, Unpack, cast

from tokenreel.arrays import Ints
from tokenreel.errors import MismatchError, TokenreelError, require
from tokenreel.order.timeline import Cursor
from tokenreel.store.snapshot import Info
from tokenreel.store.token_bytes import token_bytes
from tokenreel.stream.amend.amendment import Amended
from tokenreel.stream.plan.derived import held_out_settings, plans_by_source
from tokenreel.stream.plan.following import plan_to_keep
from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.plan.orderings import ordering_of
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.plan.rules import make_settings
from tokenreel.stream.plan.state import SavedPlan, read_state, restore_state
from tokenreel.stream.settings import Settings, SettingsArguments
from tokenreel.trainer.arguments import (
    DocumentName,
    Id,
    amendment,
    by_id_or_not,
    whole,
)
from tokenreel.trainer.backends.base import Backend
from tokenreel.trainer.batch import Batch
from tokenreel.trainer.delivery import Delivery
from tokenreel.trainer.devices import device_for
from tokenreel.trainer.opening import first_plan, open_backend
from tokenreel.trainer.pace import Pace, last_shape
from tokenreel.trainer.position import Position
from tokenreel.trainer.prefetch import Prefetcher
from tokenreel.trainer.questions import Questions
from tokenreel.trainer.ranks.agreement import Agreement
from tokenreel.trainer.ranks.find import Ranks, misuse
from tokenreel.trainer.saved.states import find_state
from tokenreel.trainer.step import Step
from tokenreel.trainer.summary import warn_of_amendment, warn_of_training_mix
from tokenreel.values import Value, digest, plain
from tokenreel.wire.security import Tls


class Loader(Questions):
    """One rank's batches of a run, and its place in that run.

        loader = Loader("data/corpus", seq_len=2048, global_batch_size=256)
        for step in loader.steps():
            for batch in step:
                batch["input_ids"]  # (256 / world_size, 2048)
        state = loader.state_dict()

    `dataset` is a folder, or with `server`, a name on that data server. `settings` is a `Settings`
    value or a YAML file, and keyword arguments such as `seq_len` override it. `state` resumes a
    run, and supplies the settings if none are given. docs/loader.md describes every argument.
    """

    info: Info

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
        prefetch_steps: int | None = None,
        timeout: float = 300,
        token: str | None = None,
        tls: Tls | None = None,
        **overrides: Unpack[SettingsArguments],
    ) -> None:
        destination = device_for(device)
        chosen = whole("rank", rank), whole("world_size", world_size, 1)
        ranks = Ranks(*chosen, group, destination.target)
        share = ranks.share
        if isinstance(state, str | os.PathLike):
            state = find_state(state).state
        saved = None if state is None else read_state(state)[0]
        asked = make_settings(saved.settings if saved and not settings else settings, overrides)
        if share.rank == 0:
            warn_of_training_mix(asked, overrides)
        pace = Pace(share, whole("micro_batch_size", micro_batch_size, 1))
        if not saved:  # a ramp's earlier sizes may be behind the checkpoint that is to come
            pace.check_shape(last_shape(asked), asked)
        self._arguments: dict[str, Any] = {  # for the loaders that this one makes
            "dataset": dataset,
            "server": server,
            "rank": rank,
            "world_size": world_size,
            "group": group,
            "micro_batch_size": micro_batch_size,
            "max_steps": max_steps,
            "device": device,
            "prefetch_steps": whole("prefetch_steps", prefetch_steps, 1),
            "timeout": timeout,
            "token": token,
            "tls": tls,
        }

        backend = open_backend(dataset, server, token, tls, share.rank, timeout)
        try:
            plan = first_plan(backend, asked, saved, timeout)
            self._position = Position(plan, whole("max_steps", max_steps))
        except BaseException:
            backend.close()
            raise
        prefetcher = Prefetcher(backend, pace, destination, timeout, prefetch_steps)
        agreement = Agreement(ranks, timeout, own_pins=asked.allow_unfinished)
        self._delivery = Delivery(self._position, prefetcher, ranks, agreement)
        if state is not None:
            self.load_state_dict(state)
        self.info = backend.describe(self._position.plan)

    # What it reads, and where it is.

    @property
    def settings(self) -> Settings:
        """As the run began. An amendment can change only `cut_conversations`."""
        return self._position.plan.settings

    @property
    def sources(self) -> list[str]:
        """The names of the sources that this run reads, or has read."""
        return self._position.plan.names

    @property
    def cursor(self) -> Cursor:
        """Where the next step starts; in the middle of a step, where that one did."""
        return self._position.cursor

    @property
    def step(self) -> int:
        """The number of the step at `cursor`."""
        return self._position.step

    @property
    def global_batch_size(self) -> int:
        """That of the step at `cursor`."""
        return self._position.global_batch_size

    @property
    def seq_len(self) -> int:
        """That of the step at `cursor`."""
        return self._position.ordering.seq_len(self.step)

    @property
    def micro_batches(self) -> int:
        """The batches that each rank gets in the step at `cursor`."""
        return self._pace.micro_batches(self.global_batch_size)

    @property
    def finished(self) -> bool:
        """No step is left: `max_steps` is reached, or the sources are exhausted."""
        return self._position.finished

    @property
    def epoch_rows(self) -> int:
        """The rows that the whole of this epoch delivers, over all ranks and without fillers."""
        ordering = self._delivery.latest_ordering()
        return ordering.timeline.rows(self._epoch_steps(ordering))

    def __len__(self) -> int:
        """The batches that the whole of this epoch yields on each rank."""
        ordering = self._delivery.latest_ordering()
        timeline = ordering.timeline
        return sum(
            len(run) * self._pace.micro_batches(timeline.batch_size(run.start))
            for run in timeline.delivered(self._epoch_steps(ordering))
        )

    def __bool__(self) -> bool:
        return True

    def tokenizer_json(self) -> str:
        """The tokenizer's definition, for `tokenizers.Tokenizer.from_str`."""
        return self._backend.tokenizer_json(self.info.tokenizer_sha256)

    def token_bytes(self) -> Ints:
        """The bytes of text that each id stands for, of shape (vocab_size,). Special ids have 0."""
        return token_bytes(self.tokenizer_json(), self.info.vocab_size)

    # Reading.

    def steps(self) -> Iterator[Step]:
        """Steps across epochs, until `max_steps` or until the sources are exhausted.

        A held-out split gives one epoch, as it does to `for`. Under torch.distributed, getting each
        step is a collective call, unless every row is full.
        """
        if self._position.restarts:
            self._delivery.move(0)
        return self._delivery.steps(one_epoch=self.settings.split != "train")

    def __iter__(self) -> Iterator[Batch]:
        """The rest of this epoch. A held-out split starts again, unless just sought or loaded."""
        if self._position.restarts:
            self._delivery.move(0)
        return self._delivery.batches(one_epoch=True)

    def forever(self) -> Iterator[Batch]:
        """Batches across epochs, until `max_steps` or until the sources are exhausted."""
        return self._delivery.batches(one_epoch=False)

    def held_out(self, split: str = "validation", **overrides: Any) -> Self:
        """A loader of another split, with this run's shape but not its mix, schedule or shuffle.

        `overrides` are settings or arguments, such as `max_rows`.
        """
        require(split != "train", "held_out() is for the validation and test splits.")
        settings = held_out_settings(self._position.ordering, self.step, self.info.sources)
        return self._like_this(**settings | {"split": split, "max_steps": None} | overrides)

    def by_source(self) -> dict[str, "Loader"]:
        """A loader for each source alone. With `max_rows`, each reads its part of that subset."""
        plans = plans_by_source(self._position.plan, self.global_batch_size, self.seq_len)
        return {name: self._reading(plan) for name, plan in plans.items()}

    def close(self) -> None:
        self._delivery.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Saving, moving and changing.

    def state_dict(self) -> dict[str, Any]:
        """Plain values, the same on every rank."""
        return self._position.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume at any world size. Changed data or settings are refused, and change nothing."""
        plan, cursor = restore_state(state, self._position.plan)
        try:
            ordering = ordering_of(self._backend.resolve(plan))
        except MismatchError as error:
            raise MismatchError(f"cannot resume: {error}") from None
        step = ordering.step_at(cursor)
        self._pace.check(ordering, step, self._position.max_steps)
        self._position.adopt(plan, ordering)
        self._delivery.agreement.own_pins = False
        self._delivery.move(step)

    def seek(
        self, *, epoch: int | None = None, offset: int | None = None, step: int | None = None
    ) -> None:
        """Go to a step, by its number or by the epoch (this one by default) and offset."""
        by_cursor = epoch is not None or offset is not None
        require(by_cursor == (step is None), "seek needs either `step`, or `epoch` and `offset`.")
        ordering = self._delivery.latest_ordering()
        number = whole("step", step)
        if number is None:
            cursor = Cursor(0, self._epoch(epoch), whole("offset", offset) or 0)
            number = ordering.step_at(cursor)
        self._delivery.move(number)

    def amend(
        self,
        *,
        weights: Mapping[str, float] | None = None,
        temperature: float | None = None,
        sources: Mapping[str, str] | None = None,
        global_batch_size: int | None = None,
        seq_len: int | None = None,
        ramp_steps: int | None = None,
        ramp_tokens: int | str | None = None,
        ramp_rows: int | None = None,
        schedule: Sequence[Mapping[str, Any]] | None = None,
        skip: range | None = None,
        quarantine: Iterable[DocumentName | Id | Path] | Id | Path | None = None,
        cut_conversations: bool = False,
        step: int | None = None,
    ) -> int:
        """Change the run from the next step on, or from `step`. Gives the first step that differs.

        Every rank must make the same call at the same step. docs/steering.md has the details.
        """
        position = self._position
        agreement = self._delivery.agreement
        try:
            ids, documents = by_id_or_not(quarantine)
            change = amendment(
                position,
                weights=weights,
                temperature=temperature,
                sources=sources or {},
                global_batch_size=global_batch_size,
                seq_len=seq_len,
                ramp_steps=ramp_steps,
                ramp_tokens=ramp_tokens,
                ramp_rows=ramp_rows,
                schedule=schedule,
                cut_conversations=cut_conversations,
                skip=skip,
                quarantine=documents,
                step=step,
            )
        except TokenreelError as error:  # the other ranks must not be left waiting
            agreement.on_amendment(position, {"amend's error": str(error)})
            raise
        agreement.on_amendment(position, plain(change) | {"the hash of the ids": digest(ids)})
        amended: Amended = agreement.first_decides(lambda: self._amended(change, ids))
        ordering = ordering_of(amended.plan)
        self._pace.check(ordering, position.next_step, position.max_steps)
        if self._pace.share.rank == 0:
            warn_of_amendment(position.ordering, ordering, change)
        self._delivery.prefetcher.discard()
        position.adopt(plan_to_keep(amended.plan, position.plan), ordering)
        position.settle()
        return amended.step

    # The rows of an epoch.

    def row_ids(self, epoch: int | None = None) -> Iterator[tuple[str, int]]:
        """The (source, id) of each row that an epoch delivers, in order, over all ranks."""
        plan = self._position.plan
        max_steps = self._position.max_steps
        epoch = self._epoch(epoch)
        ordering = self._delivery.latest_ordering()
        ordering.epoch_steps(epoch, max_steps)  # refuses now, not on iterating
        names = plan.names
        return (
            (names[source], row_id)
            for sources, ids in self._backend.epoch_rows(plan, epoch, max_steps)
            for source, row_id in zip(sources.tolist(), ids.tolist(), strict=True)
        )

    # Uses that would repeat rows.

    def __reduce__(self) -> NoReturn:
        raise misuse("as a copy or a pickle (to checkpoint it, save its state_dict())")

    def __getitem__(self, index: object) -> NoReturn:
        raise misuse("as a DataLoader's dataset (for that, use open_dataset(...).rows())")

    @property
    def _backend(self) -> Backend:
        return self._delivery.prefetcher.backend

    @property
    def _pace(self) -> Pace:
        return self._delivery.prefetcher.pace

    def _ask(self, question: Value) -> Any:
        return self._backend.ask(self._position.plan, question)

    def _world_size(self, asked: int | None) -> int:
        return whole("world_size", asked, 1) or self._pace.share.world_size

    def _epoch(self, asked: int | None) -> int:
        number = whole("epoch", asked)
        return self._position.epoch if number is None else number

    def _epoch_steps(self, ordering: Ordering) -> range:
        return ordering.epoch_steps(self._position.epoch, self._position.max_steps)

    def _like_this(self, **arguments: Any) -> Self:
        return cast(Self, Loader(**self._arguments | arguments))

    def _reading(self, plan: Plan) -> "Loader":
        """A loader like this one, at the start of another plan."""
        start = SavedPlan.of(plan).state(Cursor(plan.settings.seed, 0, 0))
        loader = self._like_this(state=start)
        loader._delivery.agreement.own_pins = self._delivery.agreement.own_pins
        return loader
