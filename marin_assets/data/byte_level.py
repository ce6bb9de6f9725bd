"""How a byte-level vocabulary spells text: each of 256 printable characters stands for a byte."""

_AS_THEMSELVES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SHIFTED = [byte for byte in range(256) if byte not in _AS_THEMSELVES]

SYMBOLS = {byte: chr(byte) for byte in _AS_THEMSELVES} | {byte: chr(256 + n) for n, byte in enumerate(_SHIFTED)}
_ALPHABET = frozenset(SYMBOLS.values())


def spelling(text: str) -> str:
    return "".join(SYMBOLS[byte] for byte in text.encode())


def is_misread(added_token: str) -> bool:
    """Added tokens are stored as plain text, and the `ByteLevel` decoder takes one like `café` for a spelling."""
    return not added_token.isascii() and _ALPHABET.issuperset(added_token)
