"""What a build may read."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from tokenreel.errors import AccessError


class Access:
    """Allows folders and remote prefixes. With `allowed=None`, it allows everything."""

    def __init__(self, allowed: Sequence[str] | None = None) -> None:
        self._open = allowed is None
        self._prefixes = [place.rstrip("/") for place in allowed or () if "://" in place]
        self.roots = [Path(place).resolve() for place in allowed or () if "://" not in place]

    def local(self, path: str | Path, name: str) -> str:
        """The real path behind any links. A refusal does not say where a link leads."""
        real = os.path.realpath(path)
        if not self._open and not any(Path(real).is_relative_to(root) for root in self.roots):
            raise self._refusal(name)
        return real

    def allows(self, path: Path) -> bool:
        return self._open or any(path.resolve().is_relative_to(root) for root in self.roots)

    def remote(self, url: str) -> None:
        under = any(f"{url}/".startswith(f"{prefix}/") for prefix in self._prefixes)
        if not self._open and (not under or ".." in unquote(url).split("/")):
            raise self._refusal(url)

    def _refusal(self, name: str) -> AccessError:
        places = ", ".join(map(str, [*self.roots, *self._prefixes])) or "nothing"
        return AccessError(
            f"{name} is outside what this builder may read ({places}). "
            "Move it there, or have the operator add an --allow."
        )
