"""Writing a cache of chats or pairs, shard by shard, so that an interrupted run keeps its finished shards."""

import contextlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from marin_assets.data.cache_checks import ShardNotes
from marin_assets.data.cache_files import DROPPED, id_type, write_cache_origins
from marin_assets.data.cache_writer import Splits
from marin_assets.data.chats.files import chat_records
from marin_assets.data.chats.masks import encode_chats, encode_completions
from marin_assets.data.chats.shapes import Chat, Completion, read_chat, read_pair
from marin_assets.data.chats.turns import Rendered, TurnFinder
from marin_assets.data.lost_text import LossCounter
from marin_assets.data.masked_cache import Masked, finalize_masked_cache, write_masked_shard
from marin_assets.data.readers import BadRecord, bad_record
from marin_assets.data.readers.records import RecordError, Unreadable
from marin_assets.data.readers.rows import Origin
from marin_assets.data.reading import Reading
from marin_assets.data.skipped import describe_first_skipped, skipped_writer
from marin_assets.data.tasks import Shard, TaskLog, group_files
from marin_assets.data.token_cache import shard_sizes
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.errors import MarinError

BATCH_RECORDS = 256
_Skip = Callable[[str, BadRecord], None]


class _Row(NamedTuple):
    path: str
    name: str
    place: str
    record: dict[str, Any] | Unreadable
    origin: Origin


@dataclass(frozen=True)
class ChatWriter:
    folder: str
    tokenizer: Tokenizer
    content: str
    """Either "chats" or "preferences"."""
    reading: Reading = field(default_factory=Reading)
    report: Callable[[int, int, int], None] = lambda files_done, files, tokens: None
    markup: bool = False
    """Whether a special token's text in a plain prompt or completion is that token."""
    shard_tokens: int = 1 << 22
    task_bytes: int = 1 << 26

    @cached_property
    def losses(self) -> LossCounter:
        return LossCounter(self.tokenizer)

    @cached_property
    def _turns(self) -> TurnFinder:
        if not self._has_template:
            raise MarinError(
                "the tokenizer has no chat template, as is usual for a base model. Pass one as chat_template=, "
                "and the special tokens that it needs as new_tokens=."
            )
        return TurnFinder(self.tokenizer)

    @property
    def _has_template(self) -> bool:
        return bool(self.tokenizer.settings.get("chat_template"))

    def write_share(self, splits: Splits, index: int = 0, count: int = 1) -> dict[str, list[Shard]]:
        """Tokenize every `count`th task, and return its shards by split. Each has the `counts` of its records."""
        tasks = [
            (split, *numbered)
            for split, files in splits.items()
            for numbered in enumerate(group_files(list(files), self.task_bytes))
        ][index::count]
        files, files_done, tokens = sum(len(paths) for *_, paths in tasks), 0, 0
        shards: dict[str, list[Shard]] = {split: [] for split in splits}
        file_numbers = {split: {path: n for n, path in enumerate(paths)} for split, paths in splits.items()}
        notes = ShardNotes(self.losses.unknown_id, has_keys="validation" in splits)

        def advance(more: int) -> None:
            nonlocal tokens
            tokens += more
            self.report(files_done, files, tokens)

        for split, number, paths in tasks:
            named = {path: splits[split][path] for path in paths}
            first_file = file_numbers[split][next(iter(paths))]
            shards[split] += self._write_task(f"{split}/{number:05d}", named, first_file, notes, advance)
            files_done += len(paths)
        return shards

    def finish(self, splits: Splits, shards: dict[str, list[Shard]]) -> dict[str, Any]:
        """Write and return the manifest."""
        filled = {split: [shard for shard in each if shard["documents"]] for split, each in shards.items()}
        for split, files in splits.items():
            if not filled[split]:
                others = f" and {len(files) - 1} more files" if len(files) > 1 else ""
                is_identical = total_counts(shards[split])["identical_pairs"]
                cause = ". Pairs with the same 'chosen' and 'rejected' are dropped" if is_identical else ""
                raise MarinError(
                    f"there is nothing to learn in {next(iter(files))}{others}, so the {split} split would be empty"
                    f"{cause}{describe_first_skipped(self.folder)}"
                )
        is_templated = any(total_counts(each)["templated"] for each in shards.values())
        end_of_turn_id = self._turns.end_of_turn_id if is_templated else None
        if is_templated and end_of_turn_id is None:
            print(
                "warning: the chat template ends the assistant's turn with no special token, so a model will not learn "
                "to stop. If the tokenizer lacks the template's tokens, pass them as new_tokens=."
            )
        untemplated = sum(total_counts(each)["untemplated"] for each in shards.values())
        if untemplated and self._has_template and not self.markup:
            print(
                f"warning: {untemplated:,} documents are plain strings and get no chat template, though the tokenizer "
                "has one. To train the model as `chat` prompts it, make each prompt a list of messages."
            )
        return finalize_masked_cache(self.folder, self.tokenizer, self.content, filled, end_of_turn_id)

    def _write_task(
        self, task: str, files: Mapping[str, str], first_file: int, notes: ShardNotes, advance: Callable[[int], None]
    ) -> list[Shard]:
        dtype = id_type(self.tokenizer)
        log = TaskLog(self.folder, task, lambda shard: shard_sizes(shard, dtype) if shard["documents"] else {})
        shards, is_finished = log.read()
        advance(sum(shard["tokens"] for shard in shards))
        if is_finished:
            return shards
        with contextlib.closing(self._rows(files, first_file)) as rows:
            remaining = itertools.islice(rows, total_counts(shards)["records"], None)
            while shard := self._write_shard(task, len(shards), remaining, notes, advance):
                shards.append(shard)
                log.write(shards, finished=False)
        log.write(shards, finished=True)
        return shards

    def _rows(self, files: Mapping[str, str], first_file: int) -> Generator[_Row]:
        for number, (path, name) in enumerate(files.items(), start=first_file):
            with contextlib.closing(chat_records(path, self.reading)) as records:
                for place, row, line, record in records:
                    yield _Row(path, name, place, record, (number, row, line))

    def _write_shard(
        self, task: str, number: int, rows: Iterator[_Row], notes: ShardNotes, advance: Callable[[int], None]
    ) -> Shard | None:
        """None once there are no rows left. Each shard has its own file of skipped records, so none is read twice."""
        documents, counts, tokens = list[tuple[Masked, Origin]](), Counter[str](), 0
        with skipped_writer(self.folder, f"{task}{number:05d}") as skip:
            while tokens < self.shard_tokens and (batch := list(itertools.islice(rows, BATCH_RECORDS))):
                documents += (encoded := self._encode(batch, counts, skip))
                tokens += (more := sum(len(each.ids) for each, _ in encoded))
                advance(more)
        if not documents:
            return {"documents": 0, "tokens": 0, "counts": dict(counts)} if counts else None
        masked, origins = zip(*documents, strict=True)
        shard = write_masked_shard(self.folder, f"{task}-{number:05d}", self.tokenizer, masked, notes)
        write_cache_origins(self.folder, shard["name"], list(origins))
        return shard | {"counts": dict(counts)}

    def _encode(self, rows: list[_Row], counts: Counter[str], skip: _Skip) -> list[tuple[Masked, Origin]]:
        kept = [(row, examples) for row in rows if (examples := self._examples(row, skip))]
        chats = [each for _, examples in kept for each in examples if isinstance(each, Rendered)]
        pairs = [each for _, examples in kept for each in examples if isinstance(each, Completion)]
        encoded = {
            Rendered: iter(encode_chats(self._turns.format, chats) if chats else ()),
            Completion: iter(encode_completions(self.tokenizer, pairs, markup=self.markup)),
        }
        texts = [*(self._turns.format.unguarded(each.text) for each in chats), *map("".join, pairs)]
        counts.update(records=len(rows), templated=len(chats), untemplated=len(pairs))
        counts[DROPPED] += int(self.losses.dropped_characters(texts).sum())
        documents = []
        for row, examples in kept:
            found = [next(encoded[type(each)]) for each in examples]
            if not all(each.mask.any() for each in found):
                self._refuse(row, "it has no token to learn.", skip)
            elif self.content == "preferences" and np.array_equal(found[0].ids, found[1].ids):
                counts["identical_pairs"] += 1
            else:
                counts.update(kept=1, split_conversations=self.content == "chats" and len(found) > 1)
                documents += [(each, row.origin) for each in found]
        return documents

    def _examples(self, row: _Row, skip: _Skip) -> list[Rendered | Completion]:
        """Empty for a record that is skipped."""
        if isinstance(row.record, Unreadable):
            skip(row.name, bad_record(row.path, row.place, row.record, self.reading))
            return []
        try:
            if self.content == "chats":
                return self._render(read_chat(row.record))
            sides = [self._render(side) for side in read_pair(row.record, has_template=self._has_template)]
            if any(len(side) > 1 for side in sides):
                raise RecordError("an answer has several turns, and the chat template cannot write them as one text.")
            return [side[0] for side in sides]
        except RecordError as error:
            self._refuse(row, str(error), skip)
            return []

    def _render(self, found: Chat | Completion) -> list[Rendered | Completion]:
        return [found] if isinstance(found, Completion) else [*self._turns.examples(found)]

    def _refuse(self, row: _Row, cause: str, skip: _Skip) -> None:
        content = json.dumps(row.record, ensure_ascii=False, default=repr)
        skip(row.name, bad_record(row.path, row.place, Unreadable(cause, content), self.reading))


def total_counts(shards: list[Shard]) -> Counter[str]:
    return sum((Counter(shard["counts"]) for shard in shards), Counter())
