"""The tiny models' tokenizer: every byte, so that any text goes in, and the made-up words that come out.

A word is a space and three letters. The pre-tokenizer cuts before each space and every word has one chain of
merges, so a reply tokenises back to the ids that made it, and the next turn finds it in the cache.
"""

from __future__ import annotations

from itertools import product

import gguf

_SPACE = "\u0120"  # a space, in GPT-2's spelling of bytes

WORDS = [_SPACE + "".join(letters) for letters in product("bdfhklmnprstvwz", "aeiou", "lnrvz")]
_MERGED = [*sorted({word[:2] for word in WORDS}), *sorted({word[:3] for word in WORDS}), *WORDS]
_CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def _bytes() -> list[str]:
    """GPT-2 spells a visible byte as itself, and numbers the others from U+0100."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    stand_ins = iter(range(0x100, 0x200))
    return [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]


TOKENS = [*_CONTROL, *_bytes(), *_MERGED]
"""The words come last."""


def add_tokenizer(header: gguf.GGUFWriter) -> None:
    header.add_tokenizer_model("gpt2")
    header.add_tokenizer_pre("gpt-2")
    header.add_token_list(TOKENS)
    header.add_token_types([gguf.TokenType.CONTROL if token in _CONTROL else gguf.TokenType.NORMAL for token in TOKENS])
    header.add_token_merges([f"{token[:-1]} {token[-1]}" for token in _MERGED])
    header.add_bos_token_id(TOKENS.index("<|endoftext|>"))
    header.add_eos_token_id(TOKENS.index("<|im_end|>"))
    header.add_add_bos_token(False)
    header.add_chat_template(_CHATML)
