"""Encodes plain texts."""

from collections.abc import Sequence

import numpy as np

from tokenreel.builder.encode.encoded import Document, Encoded, Tokens
from tokenreel.builder.encode.fim import Framer
from tokenreel.builder.encode.specials import Specials
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.store.manifest import TokenizerInfo


class TextEncoder:
    """Each document gets the dataset's BOS `before` it, and its EOS `after`."""

    before: tuple[Tokens, ...]
    after: tuple[Tokens, ...]

    def __init__(self, source: SourceRecipe, specials: Specials, info: TokenizerInfo) -> None:
        self.before, self.after = (
            () if token is None else (np.array([token]),) for token in (info.bos_id, info.eos_id)
        )
        self._specials = specials
        self._parses = source.parse_special_tokens
        wrapping = len(self.before) + len(self.after)
        fim = source.fim
        self._framer = fim and Framer(fim, specials.tokenizer, info.special_ids, wrapping)

    def encode(self, texts: Sequence[str], keys: Sequence[bytes]) -> list[Encoded]:
        occur_in = self._specials.names.occur_in
        remarks = [("special_names",) if not self._parses and occur_in(t) else () for t in texts]
        if self._framer:
            return list(map(self._framed, texts, keys, remarks))
        encoded = zip(self._specials.tokenizer.encode(texts, self._parses), remarks, strict=True)
        return [[Document(ids, None, said)] if len(ids) else "no_tokens" for ids, said in encoded]

    def _framed(self, text: str, key: bytes, remarks: tuple[str, ...]) -> Encoded:
        assert self._framer
        documents = [
            Document(tokens, None, ("fim",) * rearranged + (("extra_chunks",) if i else remarks))
            for i, (tokens, rearranged) in enumerate(self._framer.frames(text, key))
        ]
        return documents or "no_tokens"
