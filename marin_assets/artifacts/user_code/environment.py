"""Text and environment variables as a hash sees them: without secrets, and without the place of the checkout."""

import os
import re
from collections.abc import Iterable

from marin_assets.artifacts.user_code.modules import MIRROR
from marin_assets.redaction import FORWARDED, HIDDEN, redact_url, secret_values

_OF_THE_MACHINE = re.compile(
    r"(_|HOME|PATH|PWD|OLDPWD|USER|LOGNAME|SHELL|TERM|HOSTNAME|TMPDIR|(LOCAL_)?RANK|WORLD_SIZE|XLA_FLAGS"
    r"|_?(MARIN|DAGSTER|SLURM|CUDA|OMP|XDG|PYTEST|JAX)_\w+|PYTHON\w+)$"
)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]")
"""`EOS_TOKEN=<|endoftext|>` has the name of a secret, and is none."""
_NAMES_SPECIAL_TOKEN = re.compile(r"(^|_)(BOS|EOS|EOT|EOD|PAD|UNK|SEP|CLS|MASK|STOP|START|END|SPECIAL)_TOKEN$", re.I)


def _original_path(text: str) -> str:
    """A path in a cluster's copy of the project, as it is on the machine that sent the copy."""
    return re.sub(rf"(^/.*|/(?!/)[^\s:=]*)/{MIRROR}(/|$)", "/", text) if MIRROR in text else text


class Environment:
    def __init__(self, entry_file: str) -> None:
        # Only a worker has the list of forwarded variables, and it must get the same hash as its coordinator.
        self._variables = {name: value for name, value in os.environ.items() if name != FORWARDED}
        named = secret_values(self._variables)
        secrets = {value.strip() for name, value in named.items() if not _NAMES_SPECIAL_TOKEN.search(name)}
        self._secrets = sorted((s for s in secrets if s and not _SPECIAL_TOKEN.fullmatch(s)), key=len, reverse=True)
        self._folders: list[re.Pattern[str]] = []
        folder = os.path.dirname(_original_path(entry_file))
        while folder.count("/") > 1 and len(self._folders) < 3:
            self._folders.append(re.compile(re.escape(folder) + r"(?![\w.-])"))
            folder = os.path.dirname(folder)

    def portable(self, text: str, source: str = "") -> str:
        """`source` is that of the module. A word in it is no secret, even if a password happens to be the same."""
        for secret in self._secrets:
            if secret in text and secret not in source:
                text = text.replace(secret, HIDDEN)
        if "/" in text:
            text = _original_path(redact_url(text) if "://" in text else text)
            for levels_up, folder in enumerate(self._folders):
                text = folder.sub(f"<folder {levels_up}>", text)
        return text

    def portable_bytes(self, data: bytes, source: str = "") -> bytes:
        for secret in self._secrets:
            data = data if secret in source else data.replace(os.fsencode(secret), HIDDEN.encode())
        return data

    def variables(self, words: Iterable[str]) -> dict[str, str]:
        """The variables that these words name, apart from secrets and those that describe the machine."""
        whole = set(words)
        # A name may be put together, as in `f"EXP_{name}"` and `f"{prefix}_RATE"`.
        parts = [word for word in whole if word.isupper() and word.isidentifier()]
        starts, ends = tuple(part.rstrip("_") + "_" for part in parts), tuple(part for part in parts if part[0] == "_")
        found = (name for name in self._variables if name in whole or name.startswith(starts) or name.endswith(ends))
        named = (name for name in found if not _OF_THE_MACHINE.match(name))
        values = {word: self.portable(self._variables[word]) for word in named}
        return {word: value for word, value in values.items() if value.strip() != HIDDEN}
