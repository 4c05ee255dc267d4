"""What `select` made, and what it left out."""

from tokenreel.store.snapshot import Info
from tokenreel.values import Value
from tokenreel.wording import printable


class Kept(Value, frozen=True):
    """How much of one split of a source was selected."""

    documents: int
    tokens: int
    of_documents: int
    of_tokens: int


class Selection(Value, frozen=True, kw_only=True):
    """The report of `tokenreel.select`. Print it, or read its parts."""

    path: str
    info: Info  # of the new dataset
    kept: dict[str, dict[str, Kept]]  # by the original's source and split
    groups: dict[str, str | None] = {}  # with `group_by`: the value that each source stands for
    ids_listed: int = 0
    ids_not_found: int = 0
    quarantined: int | None = None  # with a state: how many the run has, none of which are kept
    repeated_tokens: int | None = None  # with a state: those kept that the run has read
    warnings: list[str] = []

    def __str__(self) -> str:
        lines = [f"{self.path} is selected, with fingerprint {self.info.fingerprint[:16]}"]
        for source, splits in self.kept.items():
            lines += [
                f"{source}, {split}: kept {kept.documents:,} of {kept.of_documents:,} documents, "
                f"{kept.tokens:,} of {kept.of_tokens:,} tokens ({kept.tokens / kept.of_tokens:.1%})"
                for split, kept in splits.items()
            ]
        for name, value in self.groups.items():
            sizes = self.info.sources[name].values()
            meaning = "" if name == value else f" (for {'null' if value is None else repr(value)})"
            lines.append(
                f"source {name}{meaning}: {sum(size.documents for size in sizes):,} documents, "
                f"{sum(size.tokens for size in sizes):,} tokens"
            )
        if self.ids_listed:
            lines.append(
                f"{self.ids_not_found:,} of the {self.ids_listed:,} listed ids were not found"
            )
        if self.repeated_tokens is not None:
            lines.append(
                f"{self.quarantined:,} documents that the run has quarantined are left out"
            )
            lines.append(
                f"{self.repeated_tokens:,} of the {self.info.tokens:,} tokens have been read by "
                "the run, and will repeat"
            )
        return printable("\n".join(lines + [f"warning: {warning}" for warning in self.warnings]))
