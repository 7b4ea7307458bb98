"""Tokens are bytes, and one character can span several of them. These turn tokens into whole characters."""

import codecs
import re
from collections.abc import Iterable

from transformers.convert_slow_tokenizer import bytes_to_unicode

PARTIAL = "\ufffd"  # what a tokenizer decodes part of a character to
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}


def token_bytes(name: str, decoded: str) -> bytes:
    """From a token's name in the vocabulary, in SentencePiece's or GPT-2's notation, and what it decodes to."""
    if PARTIAL in decoded and (byte := re.fullmatch("<0x([0-9A-F]{2})>", name)):
        return bytes.fromhex(byte[1])
    if PARTIAL in decoded and all(letter in _BYTE_OF for letter in name):
        return bytes(map(_BYTE_OF.__getitem__, name))
    return decoded.encode()


def whole_characters(tokens: Iterable[bytes]) -> list[str]:
    """Consecutive tokens as text. A character goes to the token that completes it, and stray bytes are left out."""
    return list(map(codecs.getincrementaldecoder("utf-8")("ignore").decode, tokens))


def ends_mid_character(content: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(content)
    return bool(decoder.getstate()[0])
