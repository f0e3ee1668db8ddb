"""Keeps the name of a control token, such as `<|im_end|>`, as plain text where a message has it.

Otherwise an answer that quotes one would teach the model to stop there, and a user's text could forge a turn. Before
the chat template runs, `GUARD` is put inside each such name, so the tokenizer does not recognise it. `GuardedTokenizer`
drops the guards only after it has looked for added tokens.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer, normalizers

GUARD = "\ufdd0"
"""Unicode keeps this code point for a program's own use."""
FOR_REASONING = re.compile("think|thought|reason", re.IGNORECASE)


def special_tokens(tokenizer: Any) -> set[str]:
    added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    return {*added, *tokenizer.all_special_tokens} - {""}


class ControlTokens:
    def __init__(self, names: Iterable[str]) -> None:
        """Reasoning tags are left out of `names`, since answers write those themselves."""
        kept = {name for name in names if len(name.strip()) > 1 and not FOR_REASONING.search(name)}
        self.pattern = re.compile("|".join(map(re.escape, sorted(kept, key=len, reverse=True))) or "(?!)")

    def guarded(self, value: Any) -> Any:
        """`value` is text, or JSON that holds some."""
        if isinstance(value, str):
            return self.pattern.sub(lambda name: name[0][0] + GUARD + name[0][1:], value)
        if isinstance(value, dict):
            return {self.guarded(key): self.guarded(inner) for key, inner in value.items()}
        return list(map(self.guarded, value)) if isinstance(value, list) else value


class GuardedTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def ids(self, text: str) -> list[int]:
        """The tokens that `text` would have without its guards, if the guarded names were ordinary text."""
        pieces = self._tokenizer(text.split(GUARD), add_special_tokens=False, verbose=False)["input_ids"]
        apart = [token for piece in pieces for token in piece]
        if not getattr(self._tokenizer, "is_fast", False):
            return apart
        # Tokenized whole, the text has its usual tokens. But some tokenizers then find the added token after all.
        whole = self._dropping_guards.encode(text, add_special_tokens=False).ids
        in_whole, in_apart = ([token for token in ids if token in self._added] for ids in (whole, apart))
        return whole if in_whole == in_apart else apart

    @cached_property
    def _added(self) -> set[int]:
        return set(self._tokenizer.added_tokens_decoder)

    @cached_property
    def _dropping_guards(self) -> Any:
        twin = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        twin.normalizer = normalizers.Sequence([normalizers.Replace(GUARD, ""), *filter(None, [twin.normalizer])])
        return twin
