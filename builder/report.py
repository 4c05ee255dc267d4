"""What a finished build made, and what became of every record that it read."""

from tokenreel.builder.mask_report import MaskReport, report_masks, template_warnings
from tokenreel.builder.recipe import Recipe
from tokenreel.store.fields import counted
from tokenreel.store.manifest import SPLITS
from tokenreel.store.snapshot import Info, Snapshot
from tokenreel.values import Value
from tokenreel.wording import printable

SKIPS = {
    "null": "null",
    "empty": "empty or only whitespace",
    "no_tokens": "with no tokens",
    "no_targets": "with nothing to train on",
    "too_long": "too long",
    "broken": "broken",
    "past_cap": "held out past the cap",
}
_REMARKS = {
    "extra_chunks": "more documents came from cutting long ones into chunks",
    "fim": "documents were rearranged for fill-in-the-middle",
    "surrogates": "records had lone surrogates, now U+FFFD",
    "doubtful": "with a warning, in the log of the build that read them",
    "truncated": "were truncated to max_tokens",
    "typed_names": "with a special token's name typed in a message, where it stays text",
    "reasoning_dropped": "whose last answer has reasoning that the template leaves out",
    "tools_dropped": "with tools that the template leaves out",
    "system_dropped": "with a `system` that a plain prompt leaves out. To render it, use --chat",
    "labels_dropped": "with `labels` that are not used. For their mask, give --labels-key labels",
    "special_names": "with the name of a special token in the text, which stays text. If it was "
    "rendered elsewhere, use --parse-special-tokens",
}


class Report(Value, frozen=True):
    """In each source's counts, `records` is `written` plus those that were skipped, by reason."""

    path: str
    cached: bool  # nothing needed doing
    info: Info
    counts: dict[str, dict[str, int]]
    warnings: list[str]
    masks: dict[str, MaskReport] = {}  # by source

    def __str__(self) -> str:
        verb = "is up to date" if self.cached else "is built"
        lines = [f"{self.path} {verb}, with fingerprint {self.info.fingerprint[:16]}"]
        lines.append(f"BOS {self._token(self.info.bos_id)}, EOS {self._token(self.info.eos_id)}")
        for name, counts in self.counts.items():
            fates = [f"{counts['written']:,} written"]
            fates += [f"{counts[key]:,} {text}" for key, text in SKIPS.items() if counts[key]]
            lines.append(f"{name}: {counts['records']:,} records read = {' + '.join(fates)}")
            lines += [f"  {counts[key]:,} {text}" for key, text in _REMARKS.items() if counts[key]]
            for split, held in self.info.sources[name].items():
                lines.append(f"  {split}: {held.documents:,} documents, {held.tokens:,} tokens")
            if name in self.masks:
                lines.append(str(self.masks[name]))
        return "\n".join(lines + [printable(f"warning: {warning}") for warning in self.warnings])

    def _token(self, number: int | None) -> str:
        names = [name for name, other in self.info.special_ids.items() if other == number]
        return f"{names[0]!r} (id {number})" if names else "none"


def make_report(snapshot: Snapshot, recipe: Recipe, cached: bool, warnings: list[str]) -> Report:
    info, budgets = snapshot.info, recipe.budgets()
    for split in SPLITS:
        for name in recipe.holders(split):
            held, budget = info.sources[name].get(split), budgets.get(name, {}).get(split, 0)
            if not held:
                warnings.append(
                    f"the {split} split of source {name} is empty. Add documents, or rebuild "
                    "with other fractions."
                )
            elif held.tokens < budget:
                warnings.append(
                    f"the {split} split of source {name} fell short: {held.tokens:,} tokens of "
                    f"the {budget:,} asked for."
                )
    for name, source in sorted(snapshot.header.sources.items()):
        if source.counts.get("without_id") == sum(s.documents for s in info.sources[name].values()):
            warnings.append(
                f"no record of source {name} has the id key {recipe.sources[name].id_key!r}, so "
                "its documents have no ids. Check its spelling; a nested one is written a.b."
            )
        for field, kinds in counted(source.counts).items():
            if kinds.keys() <= {"null"}:
                warnings.append(
                    f"no record of source {name} has the field {field.path!r}, so it is null "
                    "throughout. Check its spelling; a nested one is written a.b."
                )
    masks = {name: report_masks(snapshot, name) for name in info.masked}
    for name, report in masks.items():
        warnings += template_warnings(snapshot, name, report)
    keys = ("records", "written", *SKIPS, *_REMARKS)
    counts = {
        name: {key: source.counts.get(key, 0) for key in keys}
        for name, source in sorted(snapshot.header.sources.items())
    }
    return Report(str(snapshot.root), cached, info, counts, warnings, masks)
