"""Help in sections: of commands, and of each command's flags."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

_SECTIONS = {
    "What to read": "recipe format document separator records_key quotes encoding text_key id_key "
    "fields on_error",
    "Tokens and splits": "tokenizer eos bos parse_special_tokens validation test tokens",
    "Chat, prompts and given ids": "chat chat_template train_on max_tokens too_long prompt_key "
    "completion_key tokens_key labels_key mask_key",
    "The model": "device dim layers heads learning_rate init_from",
    "Checkpoints and validation": "log_every checkpoint_every keep_checkpoints validate_every "
    "validation_rows",
    "The run": "settings seq_len global_batch_size max_seq_len seed split "
    "epoch_end max_rows follow allow_unfinished",
    "Its rows": "layout shift document_mask flatten pad_id pad_multiple crop bucket_steps "
    "mask_repeats cut_conversations",
    "Its order and mix": "shuffle block_rows mix_blocks sources weights temperature schedule "
    "on_exhausted max_passes",
    "Security": "token_file tls_cert tls_key tls_ca insecure",
}
_SECTION_OF = {name: title for title, names in _SECTIONS.items() for name in names.split()}
_LEAST_FOR_SECTIONS = 30  # flags; with fewer, only those of security stand apart


class _Command(click.Command):
    example = ""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = [one for one in self.get_params(ctx) if isinstance(one, click.Option)]
        sections: dict[str, list[tuple[str, str]]] = {t: [] for t in ("Options", *_SECTIONS)}
        for flag in flags:
            title = _SECTION_OF.get(flag.name or "", "Options")
            if title != "Security" and len(flags) < _LEAST_FOR_SECTIONS:
                title = "Options"
            if record := flag.get_help_record(ctx):
                sections[title].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_help_text(ctx, formatter)
        with formatter.section("Example"):
            formatter.write(f"  tokenreel {self.name} {self.example}\n")


def command(
    example: str, name: str | None = None, **options: Any
) -> Callable[[Any], click.Command]:
    """As click's. `example` is what follows the command's name."""

    def decorate(function: Callable[..., None]) -> click.Command:
        made = click.command(name, _Command, **options)(function)
        made.example = example
        return made

    return decorate


class Commands(click.Group):
    """Lists its commands under headings."""

    def __init__(self, sections: Mapping[str, Sequence[click.Command]], **options: Any) -> None:
        super().__init__(commands=[one for own in sections.values() for one in own], **options)
        self._sections = sections

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in self._sections.items():
            with formatter.section(title):
                formatter.write_dl([(f"{c.name:8}", c.get_short_help_str(90)) for c in commands])
