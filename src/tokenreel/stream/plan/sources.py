"""How a run names its sources."""

from typing import NamedTuple

from tokenreel.errors import UsageError
from tokenreel.stream.settings import Settings


class SourceRef(NamedTuple):
    """A source of some dataset, written `DATASET:SOURCE`, or `SOURCE` for the run's own dataset.

    >>> SourceRef.parse("data/stack:python")
    SourceRef(dataset='data/stack', source='python')
    >>> print(SourceRef("", "prose"))
    prose
    """

    dataset: str
    source: str

    @classmethod
    def parse(cls, text: str) -> "SourceRef":
        dataset, _, source = text.rpartition(":")
        return cls(dataset, source)

    def __str__(self) -> str:
        return f"{self.dataset}:{self.source}" if self.dataset else self.source


def named_sources(settings: Settings) -> dict[str, SourceRef]:
    """The sources that the settings choose, each by its name in the run."""
    if isinstance(settings.sources, dict):
        return {name: SourceRef.parse(text) for name, text in settings.sources.items()}
    named: dict[str, SourceRef] = {}
    for reference in map(SourceRef.parse, settings.sources or ()):
        name = reference.source
        if name in named:
            raise UsageError(
                f"two sources are called {name!r}. Give them aliases: "
                f"sources={{'a': {str(named[name])!r}, 'b': {str(reference)!r}}}."
            )
        named[name] = reference
    return named


def spelled_sources(settings: Settings) -> dict[str, str]:
    """`named_sources` as text: the one spelling of `sources` that plans and messages have."""
    return {name: str(reference) for name, reference in named_sources(settings).items()}
