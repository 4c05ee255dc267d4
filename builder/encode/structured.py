"""Encodes conversations, prompts with completions, and given ids. All three make the same mask."""

from collections.abc import Sequence

import numpy as np

from tokenreel.builder.encode.chat import ChatEncoder
from tokenreel.builder.encode.encoded import Document, Encoded, Tokens
from tokenreel.builder.encode.specials import Specials
from tokenreel.builder.encode.template_files import no_template
from tokenreel.builder.inputs.examples import Conversation, Example, Ids, Malformed, Pair
from tokenreel.builder.inputs.records import Broken
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.store.manifest import ChatTemplate, TokenizerInfo


class ExampleEncoder:
    """Its documents are complete as they are, so nothing goes `before` or `after` them."""

    before: tuple[Tokens, ...] = ()
    after: tuple[Tokens, ...] = ()

    def __init__(
        self,
        source: SourceRecipe,
        specials: Specials,
        info: TokenizerInfo,
        template: ChatTemplate | None,
    ) -> None:
        self._options = source.options
        self._parses = source.parse_special_tokens
        self._specials = specials
        self._info = info
        self._chat = template and ChatEncoder(source, template, specials)

    def encode(self, examples: Sequence[Example], keys: Sequence[bytes]) -> list[Encoded]:
        return [self._encoded(example.value, example.remarks) for example in examples]

    def _encoded(self, value: Conversation | Pair | Ids, remarks: tuple[str, ...]) -> Encoded:
        try:
            if isinstance(value, Ids):
                document: Document | None = self._given(value)
            elif isinstance(value, Pair):
                document = self._pair(value)
            elif self._chat:
                document = self._chat.encode(value)
            else:
                return Broken(f"it has messages, and {no_template(self._info.name)}", fatal=True)
        except Malformed as error:
            return Broken(str(error))
        if not document:
            return "no_targets"
        return self._limited(document._replace(remarks=document.remarks + remarks))

    def _given(self, ids: Ids) -> Document:
        size = self._info.vocab_size
        if len(outside := ids.tokens[(ids.tokens < 0) | (ids.tokens >= size)]):
            raise Malformed(
                f"it has the id {outside[0]:,}, and those of {self._info.name} are 0 to "
                f"{size - 1:,}; check --tokenizer"
            )
        return Document(ids.tokens, ids.trained, ("given_ids",))

    def _pair(self, pair: Pair) -> Document | None:
        """The two are encoded as one text, as a model would meet them anywhere else."""
        if not pair.completion.strip():
            return None
        text = pair.prompt + pair.completion
        prompt, ids = self._specials.tokenizer.encode([pair.prompt, text], self._parses)
        bos, eos = ([] if t is None else [t] for t in (self._info.bos_id, self._info.eos_id))
        tokens = np.concatenate([bos, ids, eos], dtype=np.int64, casting="unsafe")
        trained = np.ones(len(tokens), np.bool_)
        if self._options.train_on != "all":
            trained[: len(bos) + self._specials.tokens_within(prompt, ids)] = False
        spelled = not self._parses and self._specials.names.occur_in(text)
        return Document(tokens, trained, ("special_names",) if spelled else ())

    def _limited(self, document: Document) -> Encoded:
        tokens, trained, remarks = document
        most = self._options.max_tokens
        if most and len(tokens) > most:
            if self._options.too_long == "drop":
                return "too_long"
            if self._options.too_long == "fail":
                return Broken(
                    f"it has {len(tokens):,} tokens, and max_tokens is {most:,}; raise that, or "
                    "set too_long to drop or truncate",
                    fatal=True,
                )
            trained = None if trained is None else trained[:most]
            if trained is not None and not trained[1:].any():
                return "too_long"  # for its start to have anything to train on
            document = Document(tokens[:most], trained, (*remarks, "truncated"))
        if trained is not None and not trained[1:].any():  # a first token is never a target
            return "no_targets"
        return [document] if len(tokens) else "empty"
