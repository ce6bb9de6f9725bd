"""Finding the credentials in URLs, in time that is linear in the text."""

import re
from urllib.parse import quote, unquote

HIDDEN = "[hidden]"

_PLAIN_USER = re.compile(r"(?<=://)[^/\s@]{1,500}(?=@)")
_PLAIN_PARAMETER = re.compile(
    r"([?&][\w-]{0,30}(?:token|sig|signature|key|credential|password)=)[^&\s\"']+", re.IGNORECASE
)

_SUSPECT_WORD = re.compile(r"(?<!\S)\S*[@=%]\S*")
_AFTER_SCHEME = re.compile(r"(://|:\\/\\/)")  # JSON may escape its slashes.
_HOST = r"(?:localhost|\[[\d:a-fA-F]+\]|[\w-]+(?:\.[\w-]+)+)"
_HOST_AND_PATH = re.compile(rf"(?:{_HOST}(?::\d{{1,5}})?|[\w-]+:\d{{1,5}})\\?/")
_USER_AND_COLON = re.compile(r"[^/:\[]*:(?!:)")
_PORT_LIKE_PASSWORD = re.compile(rf"(?!{_HOST}:)[^:]*:\d+/[^/?]+")

_PARAMETER = re.compile(r"(?:([?&]|\\u0026|(?<=&amp);)|[#;])([\w.%\[\]-]+)=")
_VALUE = re.compile(r"""(?:[^&"']|["'](?=\w))+""")
_NAME_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_NAME = re.compile(
    r"secret(?!ar)|passw|passphrase|passcode|credential|signature|authori[sz]ation|authentication|assertion"
    r"|sess(ion)? ?id|(api|access|private)key|(token|key|pwd|auth|jwt)\b"
    r"|\b(sig|pass|pw|psk|sas|hmac|bearer|creds?|cookie|otp|pat)\b"
)
# As often a language or a year, so their values count only if they are long.
_AMBIGUOUS_NAMES, _MIN_AMBIGUOUS_LENGTH = ("code", "session", "sid", "ticket", "tokens", "keys"), 16

_ENCODED_RUN = re.compile(r"[\w%.~+/\[\]-]+")
_ENCODED_DELIMITER = re.compile(r"%(25)*(3D|40)", re.IGNORECASE)
_MAX_ENCODINGS, _MAX_PASSES = 3, 4


def redact_url(text: str) -> str:
    """Hide credentials inside URLs. The result does not depend on the environment, so it can serve as a key."""
    # Release 0.1 hid only the plain forms, and its results are keys in records. Hiding those first, until nothing more
    # changes, gives such a key the same result as the URL that it was made from.
    text = _hide_plain(_hide_plain(text))
    for _ in range(_MAX_PASSES):
        before, text = text, _hide_plain(_hide_words(text))
        if text == before:
            break
    return text


def _hide_plain(text: str) -> str:
    return _PLAIN_PARAMETER.sub(rf"\1{HIDDEN}", _PLAIN_USER.sub(HIDDEN, text))


def _hide_words(text: str, encodings: int = 0) -> str:
    def hide_encoded(run: re.Match[str]) -> str:
        """A URL may be a parameter of another."""
        if encodings == _MAX_ENCODINGS or not _ENCODED_DELIMITER.search(run[0]):
            return run[0]
        hidden = _hide_words(decoded := unquote(run[0]), encodings + 1)
        return run[0] if hidden == decoded else quote(hidden, safe="[]")

    def hide_word(found: re.Match[str]) -> str:
        word = _hide_parameters(_hide_users(found[0]))
        return _ENCODED_RUN.sub(hide_encoded, word) if "%" in word else word

    return _SUSPECT_WORD.sub(hide_word, text)


def _hide_users(word: str) -> str:
    """A word holds several URLs if they are chained, as in `zip://a.txt::https://host/a.zip`."""
    parts = _AFTER_SCHEME.split(word)
    for index in range(2, len(parts), 2):
        if not parts[index - 2].endswith("file"):
            parts[index] = _hide_user(parts[index])
    return "".join(parts)


def _hide_user(address: str) -> str:
    """A password may hold `/` and `@` unescaped, and a path may hold `@` too."""
    first, *others = address.split("@")
    if not others or not _is_user(first):
        return address
    host = next((index for index, part in enumerate(others) if _HOST_AND_PATH.match(part)), len(others) - 1)
    return "@".join([HIDDEN, *others[host:]])


def _is_user(text: str) -> bool:
    """Whether what stands in front of the first `@` is a user, and not a host with the start of a path."""
    if "/" not in text:
        return True
    if _HOST_AND_PATH.match(text):
        return bool(_PORT_LIKE_PASSWORD.fullmatch(text))
    return bool(_USER_AND_COLON.match(text))


def _hide_parameters(word: str) -> str:
    # Outside a URL, `#` starts a comment and `;` a statement.
    is_url, parts, end = "/" in word or "?" in word, [], 0
    for found in _PARAMETER.finditer(word):
        if found.start() < end or not (found[1] or is_url):
            continue
        name = " ".join(_NAME_PART.findall(unquote(found[2]))).lower()
        least = 1 if _SECRET_NAME.search(name) else _MIN_AMBIGUOUS_LENGTH if name in _AMBIGUOUS_NAMES else None
        if least and (value := _VALUE.match(word, found.end())) and len(value[0]) >= least:
            parts += [word[end : found.end()], HIDDEN]
            end = value.end()
    return "".join([*parts, word[end:]])
