"""The text of a token cache that a model is scored on."""

import bisect
from collections.abc import Iterator

from marin_assets.data.token_cache import TokenStream, read_manifest

_GROUP_TOKENS = 1 << 20


class HeldOutText:
    """The validation split if there is one, or else all. With `max_tokens`, the first documents that fit."""

    def __init__(self, path: str, max_tokens: int | None = None) -> None:
        self.split = "validation" if "validation" in read_manifest(path)["splits"] else "train"
        self._stream = stream = TokenStream(path, self.split)
        self.documents, self.bytes, self._longest = stream.num_documents, stream.num_bytes, None
        self.tokens = stream.num_tokens - self.documents * (specials := 1 + (stream.bos_id is not None))
        if max_tokens is None or max_tokens >= stream.num_tokens:
            return
        ends = range(stream.num_documents + 1)
        self.documents = bisect.bisect_right(ends, max_tokens, key=lambda count: stream.end_of(count)[0]) - 1
        if stream.end_of(self.documents)[1] == 0:
            self.documents = bisect.bisect_right(ends, 0, key=lambda count: stream.end_of(count)[1])
            self._longest = max_tokens
        tokens, self.bytes = stream.end_of(self.documents)
        self.tokens = tokens - self.documents * specials
        if self._longest and self.tokens > max_tokens:
            # Not even one document fits, so its bytes are shared out evenly over its tokens.
            self.tokens, self.bytes = max_tokens, max(1, round(self.bytes * max_tokens / self.tokens))

    def groups(self) -> Iterator[list[list[int]]]:
        """Documents, some at a time. Each is its BOS, or else an EOS, and then the tokens of its text."""
        stream, group, size = self._stream, [], 0
        for _, ids in zip(range(self.documents), stream.documents(), strict=False):
            document = [stream.eos_id] * (stream.bos_id is None) + ids[:-1].tolist()
            group.append(document[: self._longest and self._longest + 1])
            if (size := size + len(ids)) >= _GROUP_TOKENS:
                yield group
                group, size = [], 0
        if group:
            yield group
