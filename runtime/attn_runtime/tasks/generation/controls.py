"""The tokens that give a conversation its structure, which only the chat template may write."""

from __future__ import annotations

import json
import secrets
import string
from collections import Counter
from functools import cached_property

from attn_runtime.bundle.generation import Prompts
from attn_runtime.tasks.tokenizer import Tokenizer

# Gemma's vocabulary has these tags as added tokens, for text about web pages.
_ELEMENTS = """
    a b blockquote body caption code div em footer h1 h2 h3 h4 h5 h6 html i iframe img li s span strong sub
    sup table tbody td tfoot th thead tr u ul
"""
_HTML = {f"<{slash}{name}>" for name in _ELEMENTS.split() for slash in ("", "/")}


class ControlTokens:
    """The added tokens that are special, that the template spells, or that are markup, like <think>.

    Other added tokens are words, HTML or white space, which a message may use. So is a character that the
    vocabulary has no other token for.
    """

    def __init__(self, settings: Prompts, tokenizer: Tokenizer) -> None:
        self._settings, self._tokenizer = settings, tokenizer
        self.ids: dict[str, int] = {}
        for token in tokenizer.added_tokens:
            text = token["content"]
            is_markup = {text[:1], text[-1:]} <= set(string.punctuation) and text not in _HTML
            is_named = text in (settings.chat_template or "") or text in settings.special_tokens.values()
            is_plain = not text.strip() or (len(text) == 1 and token["id"] < tokenizer.base_size)
            if (token["special"] or is_named or is_markup) and not is_plain:
                self.ids[text] = token["id"]
        self._aliases = {text: f"<{secrets.token_hex(8)}>" for text in self.ids}

    def encode(self, pieces: list[str]) -> list[int]:
        """`pieces` are texts and control tokens, alternating. A token that a text spells stays text."""
        ids = self._tokenizer.ids("".join(pieces), "the prompt")
        controls, texts = set(self.ids.values()), pieces[::2]
        # The ids are counted too, as a normalizer or a merge can make a token of another spelling.
        own = Counter(self.ids[token] for token in pieces[1::2])
        extra = Counter(one for one in ids if one in controls) - own
        if not extra and not any(token in text for text in texts for token in self.ids):
            return ids
        aliased = (self._aliases[piece] if at % 2 else piece for at, piece in enumerate(pieces))
        return self._aliased.ids("".join(aliased), "the prompt")

    @cached_property
    def _aliased(self) -> Tokenizer:
        """The same tokenizer, but its control tokens have names that no message can know.

        No release of tokenizers can skip an added token that is not special. And to encode each text by
        itself would change the spaces beside the tokens.
        """
        fields, aliases = json.loads(self._tokenizer.definition), self._aliases
        for token in fields["added_tokens"]:
            if token["content"] in aliases:
                token.update(content=aliases[token["content"]], normalized=False, single_word=False)
        model = fields["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {aliases.get(piece, piece): at for piece, at in model["vocab"].items()}
        else:
            model["vocab"] = [[aliases.get(piece, piece), score] for piece, score in model["vocab"]]
        if model.get("unk_token") in aliases:
            model["unk_token"] = aliases[model["unk_token"]]
        if "merges" in model:
            pairs = (one.split(" ") if isinstance(one, str) else one for one in model["merges"])
            model["merges"] = [pair for pair in pairs if aliases.keys().isdisjoint((*pair, "".join(pair)))]
        return Tokenizer(json.dumps({**fields, "post_processor": None}), self._settings)
