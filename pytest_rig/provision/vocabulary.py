"""The generated models' tokenizer: every byte, so that any text goes in, and some words of one token each.

A word starts with a space. The pre-tokenizer cuts before each space and every word has one chain of merges, so a reply
tokenises back to the ids that made it, and the next turn finds it in the cache.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product

import gguf

_SPACE = "\u0120"  # a space, in GPT-2's spelling of bytes
_CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TOOL_CALL = "<tool_call>"
"""One token, as in real models. It has the place of the last byte, which no UTF-8 text holds."""

_CHATML = (
    "{% if tools %}<|im_start|>system\nTools:"
    "{% for tool in tools %} {{ tool.function | tojson }}{% endfor %}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _spell_bytes() -> list[str]:
    """GPT-2's spelling of each byte: a visible one is itself, and the others are numbered from U+0100."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    spellings = []
    next_substitute = 0x100
    for byte in range(256):
        if byte in visible:
            spellings.append(chr(byte))
        else:
            spellings.append(chr(next_substitute))
            next_substitute += 1
    return spellings


BYTES = _spell_bytes()


class Vocabulary:
    """The tokens of a generated model that knows these words."""

    def __init__(self, words: Iterable[str]) -> None:
        self.words = [_SPACE + word for word in words]
        # A word is merged letter by letter, so each of its beginnings must be a token too.
        prefixes: set[str] = set()
        for word in self.words:
            prefixes.update(word[:length] for length in range(2, len(word)))
        prefixes -= set(self.words)
        shortest_first = sorted(prefixes, key=lambda prefix: (len(prefix), prefix))
        self._merged = [*shortest_first, *self.words]
        self.tokens = [*_CONTROL, *BYTES[:-1], _TOOL_CALL, *self._merged]
        """In the order of their ids. The words come last."""

    def is_plain_text(self, token: str) -> bool:
        """Whether the token has no special meaning, and holds only spaces and visible ASCII."""
        if token in _CONTROL or token == _TOOL_CALL:
            return False
        return all("!" <= letter <= "~" or letter == _SPACE for letter in token)

    def add_to(self, header: gguf.GGUFWriter) -> None:
        """Add the tokenizer and a ChatML template to a model's header."""
        kinds = [gguf.TokenType.CONTROL if token in _CONTROL else gguf.TokenType.NORMAL for token in self.tokens]
        kinds[self.tokens.index(_TOOL_CALL)] = gguf.TokenType.USER_DEFINED
        header.add_tokenizer_model("gpt2")
        header.add_tokenizer_pre("gpt-2")
        header.add_token_list(self.tokens)
        header.add_token_types(kinds)
        header.add_token_merges([f"{token[:-1]} {token[-1]}" for token in self._merged])
        header.add_bos_token_id(self.tokens.index("<|endoftext|>"))
        header.add_eos_token_id(self.tokens.index("<|im_end|>"))
        header.add_add_bos_token(False)
        header.add_chat_template(_CHATML)


MADE_UP = Vocabulary("".join(letters) for letters in product("bdfhklmnprstvwz", "aeiou", "lnrvz"))
"""The vocabulary of the models with random weights: made-up words of three letters."""
