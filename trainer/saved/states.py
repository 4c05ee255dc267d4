"""A loader's state in a JSON file, a run's folder or a torch checkpoint. Reading needs no torch."""

import contextlib
import fcntl
import json
import os
import pickle
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tokenreel.errors import NotFoundError, UsageError, require
from tokenreel.extras import needs
from tokenreel.store.files import replacing
from tokenreel.stream.plan.state import STATE_KEYS, states_in
from tokenreel.trainer.saved import distributed
from tokenreel.trainer.saved.skeleton import archive_skeleton

CHECKPOINT = "checkpoint.pt"
_BESIDE = "loader.json"  # a copy of the state in a reference checkpoint, which needs no torch
_IN_FOLDERS = (
    CHECKPOINT,
    "trainer_state.json",  # Hugging Face's Trainer
    "custom_checkpoint_0.pkl",  # accelerate
    distributed.METADATA,
)
_LOCK = ".lock"


class Saved(NamedTuple):
    """A state, and where it was found."""

    path: Path
    state: dict[str, Any]
    world_size: int  # 1 unless the file records it
    in_folder: bool  # it was named by its folder


def find_state(where: str | os.PathLike[str]) -> Saved:
    path = Path(where)
    if path.is_dir():
        inside = [path / name for name in _IN_FOLDERS if (path / name).exists()]
        if not inside:
            raise NotFoundError(f"{path} holds no checkpoint. Name the state's file.")
        path = inside[0]
    try:
        content = _content(path)
        states = list(states_in(content))
    except OSError as error:
        raise NotFoundError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{path} is not a torch checkpoint, nor valid JSON at line {error.lineno}."
        ) from None
    except Exception:  # unpickling raises many kinds
        states = []
    if len(states) != 1:
        raise UsageError(
            f"{path} holds {len(states) or 'no'} loader states. Give a checkpoint from torch.save, "
            "or a JSON file, that has one Loader.state_dict()."
        )
    world_size = content.get("world_size") if isinstance(content, dict) else None
    return Saved(
        path, dict(states[0]), world_size if isinstance(world_size, int) else 1, path != Path(where)
    )


def rewrite_state(saved: Saved, state: Mapping[str, Any], out: Path | None) -> Path:
    """Put `state` in the place of the saved one, in its file or in a copy. Gives the file."""
    require(
        saved.path.name != distributed.METADATA,
        "a distributed checkpoint cannot be rewritten. Resume from it, and call loader.amend().",
    )
    require(
        out or saved.path.name != _BESIDE or not saved.path.with_name(CHECKPOINT).exists(),
        f"{saved.path} is only a copy of what is in {CHECKPOINT}. Name their folder as --state.",
    )
    path = out or saved.path
    if out and (out.is_dir() or saved.in_folder):
        path = out / saved.path.name
    if path != saved.path and path.exists():
        raise UsageError(f"{path} exists already. Use another --out.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with hold(path.parent) if (path.parent / _LOCK).exists() else contextlib.nullcontext():
        archive = zipfile.is_zipfile(saved.path)
        content = _load_checkpoint(saved.path) if archive else json.loads(saved.path.read_bytes())
        if (held := next(states_in(content))) != saved.state:
            raise UsageError(f"{saved.path} changed meanwhile. Stop its run, and amend it again.")
        held.update(state)
        with replacing(path) as file:
            if archive:
                sys.modules["torch"].save(content, file)
            else:
                file.write(json.dumps(content, indent=2).encode() + b"\n")
        if path.name == CHECKPOINT and saved.path.with_name(_BESIDE).exists():
            write_beside(path, state)
    return path


def write_beside(checkpoint: Path, state: Mapping[str, Any]) -> None:
    with replacing(checkpoint.with_name(_BESIDE)) as file:
        file.write(json.dumps(state, indent=2).encode() + b"\n")


def hold(folder: Path) -> BinaryIO:
    """Keep others from changing a run's folder until this is closed, or the process ends."""
    lock = (folder / _LOCK).open("wb")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise UsageError(
            f"another trainer is using {folder}. Stop it, or use another --out."
        ) from None
    except OSError:  # this file system has no locks
        pass
    return lock


def _content(path: Path) -> Any:
    if path.name == distributed.METADATA:
        return list(distributed.groups_with(path, STATE_KEYS))
    return archive_skeleton(path) if zipfile.is_zipfile(path) else json.loads(path.read_bytes())


def _load_checkpoint(path: Path) -> Any:
    with needs("train"):
        import torch
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UsageError(
            f"{path} holds more than tensors and plain values, so it cannot be rewritten safely. "
            "Resume from it, and call loader.amend()."
        ) from None
