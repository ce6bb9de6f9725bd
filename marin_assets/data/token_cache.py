"""Reading a token cache. docs/data.md describes the format.

Every access is a ranged read, so a cache never loads whole, and a file that was cut short is an error and not zeros.
"""

import bisect
import itertools
import operator
import os
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from marin_assets import storage
from marin_assets.errors import MarinError, check_format
from marin_assets.fields import suggests_keywords, to_integer

if TYPE_CHECKING:
    from marin_assets.data.tokenizer import Tokenizer

FORMAT = 1
MASKED_FORMAT = 2
"""That of a cache with loss masks, which earlier releases must not read as plain text."""
MANIFEST_FILE = "cache.json"
INDEX_TYPE = np.dtype([("token_end", "<u8"), ("byte_end", "<u8")])
_INDEX_ROWS_AT_ONCE = 1 << 14


def shard_sizes(shard: dict[str, Any], dtype: np.dtype) -> dict[str, int]:
    """The files of a shard, and how long they must be. One that counts its learned tokens has a mask."""
    return ({shard["name"] + ".mask": shard["tokens"]} if "learned" in shard else {}) | {
        shard["name"] + ".tokens": shard["tokens"] * dtype.itemsize,
        shard["name"] + ".index": shard["documents"] * INDEX_TYPE.itemsize,
    }


def read_manifest(path: str) -> dict[str, Any]:
    try:
        manifest = storage.read_json(storage.join(path, MANIFEST_FILE))
        check_format(path, manifest["format"], MASKED_FORMAT)
    except (FileNotFoundError, NotADirectoryError):
        raise MarinError(f"{path} is not a finished token cache: it has no {MANIFEST_FILE}") from None
    except (ValueError, LookupError, TypeError):
        raise MarinError(f"{storage.join(path, MANIFEST_FILE)} is damaged") from None
    return manifest


class TokenStream:
    """One split's documents concatenated, as training reads them."""

    def __init__(self, path: str, split: str) -> None:
        manifest = read_manifest(path)
        if split not in manifest["splits"]:
            raise MarinError(f"{path} has no split {split!r}; it has {', '.join(map(repr, manifest['splits']))}")
        self.path = path
        self.eos_id: int = manifest["eos_id"]
        self.bos_id: int | None = manifest["bos_id"]
        self.content: str = manifest.get("content", "text")
        """Either "text", or with masks "chats" or "preferences". Documents 2i and 2i + 1 of the last are pair i."""
        self._dtype = np.dtype(manifest["dtype"])
        self._shards: list[dict[str, Any]] = manifest["splits"][split]
        self.shard_names: list[str] = [shard["name"] for shard in self._shards]
        self._starts = {
            unit: [0, *itertools.accumulate(shard[unit] for shard in self._shards)]
            for unit in ("documents", "tokens", "bytes")
        }
        self.num_documents, self.num_tokens, self.num_bytes = (starts[-1] for starts in self._starts.values())
        self.num_learned: int = sum(shard.get("learned", shard["tokens"]) for shard in self._shards)
        found = storage.list_files(storage.join(path, split))
        for shard in self._shards:
            for name, size in shard_sizes(shard, self._dtype).items():
                if found.get(name.removeprefix(split + "/")) != size:
                    raise self._damaged(name)

    def _damaged(self, name: str) -> MarinError:
        return MarinError(
            f"{storage.join(self.path, name)} is missing or has the wrong size. "
            f"Run `marin-assets verify {self.path} --repair`, and the next run builds it again."
        )

    def _read(self, name: str, dtype: np.dtype, start: int, end: int) -> np.ndarray:
        try:
            content = storage.read_bytes(storage.join(self.path, name), start * dtype.itemsize, end * dtype.itemsize)
        except FileNotFoundError:
            raise self._damaged(name) from None
        if len(content) != (end - start) * dtype.itemsize:
            raise self._damaged(name)
        return np.frombuffer(content, dtype)

    def tokens(self, start: int, count: int) -> np.ndarray:
        """`count` ids from position `start`. The stream wraps around: its first token follows its last."""
        starts, parts = self._starts["tokens"], []
        while count > 0:
            start %= self.num_tokens
            shard = bisect.bisect_right(starts, start) - 1
            offset, length = start - starts[shard], min(count, starts[shard + 1] - start)
            parts.append(self._read(self._shards[shard]["name"] + ".tokens", self._dtype, offset, offset + length))
            start, count = start + length, count - length
        return np.concatenate(parts, dtype=np.int32, casting="unsafe")

    def end_of(self, documents: int) -> tuple[int, int]:
        """The tokens, and the bytes of text, in the first `documents` documents."""
        if documents == 0:
            return 0, 0
        shard = bisect.bisect_left(self._starts["documents"], documents) - 1
        offset = documents - self._starts["documents"][shard]
        token_end, byte_end = self._read(self._shards[shard]["name"] + ".index", INDEX_TYPE, offset - 1, offset).item()
        return self._starts["tokens"][shard] + token_end, self._starts["bytes"][shard] + byte_end

    def lengths(self) -> np.ndarray:
        """The number of tokens in each document."""
        ends = (self._read(shard["name"] + ".index", INDEX_TYPE, 0, shard["documents"]) for shard in self._shards)
        return np.concatenate([np.diff(each["token_end"].astype(np.int64), prepend=0) for each in ends])

    def document(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """A document's ids, and which of them are learned."""
        if not 0 <= index < self.num_documents:
            raise IndexError(f"there is no document {index} in a cache of {self.num_documents}")
        name, offset = self.shard_of(index)
        ends = self._read(name + ".index", INDEX_TYPE, max(offset - 1, 0), offset + 1)["token_end"]
        start, end = [0, *ends.tolist()][-2:]
        return self._read(name + ".tokens", self._dtype, start, end).astype(np.int32), self._mask(name, start, end)

    def shard_of(self, document: int) -> tuple[str, int]:
        """The name of the shard that holds a document, and how many come before it there."""
        shard = bisect.bisect_right(self._starts["documents"], document) - 1
        return self._shards[shard]["name"], int(document) - self._starts["documents"][shard]

    def documents_between(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """The number, start and end of each document that has a token from `start` to before `end`."""
        starts = self._starts["tokens"]
        for number in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, end)):
            first, count = self._starts["documents"][number], self._shards[number]["documents"]
            name, offset = self._shards[number]["name"] + ".index", starts[number]
            # Narrowed down by single reads, since one shard's index may have megabytes.
            low, high = 0, count
            while high - low > _INDEX_ROWS_AT_ONCE:
                middle = (low + high) // 2
                is_before = offset + self._read(name, INDEX_TYPE, middle - 1, middle).item()[0] <= start
                low, high = (middle, high) if is_before else (low, middle)
            rows = self._read(name, INDEX_TYPE, max(low - 1, 0), min(high + end - start, count))
            bounds = offset + np.concatenate([np.zeros(int(low == 0), int), rows["token_end"].astype(int)])
            for index in np.flatnonzero((bounds[1:] > start) & (bounds[:-1] < end)).tolist():
                yield first + low + index, int(bounds[index]), int(bounds[index + 1])

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from marin_assets.data.tokenizer import Tokenizer

        return Tokenizer.from_folder(self.path)

    def text_range(self, length: int) -> range:
        """Where the text lies among a document's ids: between the BOS and EOS that frame it. A chat is all text."""
        return range(self.bos_id is not None, length - 1) if self.content == "text" else range(length)

    def text(self, ids: np.ndarray, start: int = 0, end: int | None = None) -> str:
        """That of a document's ids, or of those from `start` to before `end`."""
        inner = self.text_range(len(ids))
        end = inner.stop if end is None else min(end, inner.stop)
        return self.tokenizer.decode(ids[max(start, inner.start) : end].tolist(), with_special=True)

    def _mask(self, shard: str, start: int, end: int) -> np.ndarray:
        if self.content == "text":
            return np.ones(end - start, bool)
        return self._read(shard + ".mask", np.dtype("u1"), start, end) != 0

    def masks(self) -> Iterator[np.ndarray]:
        """The mask of every document in order, a shard at a time."""
        for shard in self._shards:
            ends = self._read(shard["name"] + ".index", INDEX_TYPE, 0, shard["documents"])["token_end"].tolist()
            mask = self._mask(shard["name"], 0, shard["tokens"])
            yield from (mask[start:end] for start, end in itertools.pairwise([0, *ends]))

    def documents(self) -> Iterator[np.ndarray]:
        """Every document in order, a shard at a time."""
        for tokens, ends in self.shards():
            yield from (tokens[start:end] for start, end in itertools.pairwise([0, *ends.tolist()]))

    def shards(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The ids of each, and where its documents end among them."""
        return ((self.ids_of_shard(number), self.ends_in_shard(number)) for number in range(len(self._shards)))

    def ids_of_shard(self, number: int) -> np.ndarray:
        shard = self._shards[number]
        return self._read(shard["name"] + ".tokens", self._dtype, 0, shard["tokens"])

    def ends_in_shard(self, number: int) -> np.ndarray:
        shard = self._shards[number]
        return self._read(shard["name"] + ".index", INDEX_TYPE, 0, shard["documents"])["token_end"].astype(np.int64)


@suggests_keywords
class TokenizedCache:
    """One split of a built token cache, as a sequence of documents. Get one from `TokenizedCache.open`.

    `len(cache)` is the number of documents, and `cache[i]` the ids of one, as a NumPy array of int32 with its BOS and
    EOS. Each access reads only that document. As a type, `ArtifactStep[TokenizedCache]` is a handle to a token cache.

    Args:
        stream: The reader of the split's files, which `open` makes.

    Example:
        (path,) = StepRunner().run([tokenized("tokenized/notes", "notes.txt", "openai-community/gpt2", "dev")])
        cache = TokenizedCache.open(path)
        longest = max(len(ids) for ids in cache)
    """

    def __init__(self, stream: TokenStream) -> None:
        self._stream = stream

    @classmethod
    def open(cls, path: str | os.PathLike[str], split: str = "train") -> "TokenizedCache":
        """Open one split of a built token cache.

        Args:
            path: The cache's folder or URL, such as a path that `StepRunner.run` returns.
            split: `"train"` or `"validation"`.

        Example:
            cache = TokenizedCache.open("local_store/tokenized/stories/2026.06.28", split="validation")
            print(len(cache), cache[0])
        """
        return cls(TokenStream(storage.absolute(path), split))

    def __len__(self) -> int:
        """The number of documents."""
        return self._stream.num_documents

    def __getitem__(self, index: int) -> np.ndarray:
        """The ids of one document. A negative index counts from the end."""
        return self._document(index)[0]

    def mask(self, index: int) -> np.ndarray:
        """Booleans beside `cache[index]`, true on the tokens that are learned.

        In a chat, those are the assistant's words, tool calls and end of turn. In plain text they are all tokens.

        Args:
            index: The document's number. A negative one counts from the end.

        Example:
            cache = TokenizedCache.open("local_store/tokenized/chats/dev")
            learned = cache[0][cache.mask(0)]
        """
        return self._document(index)[1]

    def text(self, index: int) -> str:
        """A document as text, decoded by the cache's own tokenizer.

        Plain text comes without its BOS and EOS. A chat comes as its template wrote it, with its special tokens. What
        the tokenizer changed or dropped, such as case, stays so.

        Args:
            index: The document's number. A negative one counts from the end.

        Example:
            cache = TokenizedCache.open("local_store/tokenized/stories/2026.06.28")
            print(cache.text(0))
        """
        return self._stream.text(self[index])

    def _document(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        index = operator.index(index if (whole := to_integer(index)) is None else whole)
        if not -len(self) <= index < len(self):
            raise IndexError(f"there is no document {index} in a cache of {len(self)}")
        return self._stream.document(index % len(self))

    def __iter__(self) -> Iterator[np.ndarray]:
        """The ids of each document, in order."""
        return (self[index] for index in range(len(self)))
