"""Turning one of Levanter's token caches into one of ours, with the same ids."""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np

from marin_assets.data import levanter
from marin_assets.data.cache_checks import ShardNotes
from marin_assets.data.cache_files import SHARD_TOKENS, Documents, id_type, write_shard
from marin_assets.data.lost_text import LossCounter
from marin_assets.data.tasks import Shard, TaskLog
from marin_assets.data.token_cache import shard_sizes
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.errors import MarinError

TASK_DOCUMENTS = 1 << 18


def _converted(ids: np.ndarray, offsets: np.ndarray, tokenizer: Tokenizer, where: str) -> Documents:
    """Levanter gives a BOS to any tokenizer that has one, and we only to those that add it themselves."""
    advice = "Pass the tokenizer that it was made with."
    if ids.min() < 0 or ids.max() >= tokenizer.vocab_size:
        raise MarinError(
            f"{where} holds the id {ids.max():,}, and the tokenizer has {tokenizer.vocab_size:,}. {advice}"
        )
    if len(others := np.setdiff1d(ids[offsets[1:] - 1], [tokenizer.eos_id])):
        raise MarinError(f"a document of {where} ends in {others[0]}, not in the EOS, {tokenizer.eos_id}. {advice}")
    bos_id = tokenizer.special_tokens.get(tokenizer.settings.get("bos_token", ""), tokenizer.bos_id)
    has_bos = (ids[offsets[:-1]] == bos_id) & (np.diff(offsets) > 1)
    plain = np.delete(ids, np.concatenate([offsets[:-1][has_bos], offsets[1:] - 1])).astype(id_type(tokenizer))
    ends = np.cumsum(np.diff(offsets) - 1 - has_bos)
    return Documents(*tokenizer.add_bos_eos(plain, ends), tokenizer.count_bytes(plain, ends), np.zeros_like(ends))


def import_share(
    root: str, folder: str, tokenizer: Tokenizer, report: Callable[[int, int], None], index: int = 0, count: int = 1
) -> dict[str, list[Shard]]:
    """Convert one of `count` slices of the cache at `root`, and return its shards by split."""
    splits = levanter.find_parts(root)
    tasks = [
        (split, path, start, min(start + TASK_DOCUMENTS, documents))
        for split, parts in splits.items()
        for path, documents in parts.items()
        for start in range(0, documents, TASK_DOCUMENTS)
    ]
    numbers = range(len(tasks) * index // count, len(tasks) * (index + 1) // count)
    found: dict[str, list[Shard]] = {split: [] for split in splits}
    notes = ShardNotes(LossCounter(tokenizer).unknown_id, has_keys="validation" in splits)
    for (split, path), group in itertools.groupby(numbers, lambda number: tasks[number][:2]):
        with levanter.open_part(path, splits[split][path]) as part:
            for number in group:
                report(number - numbers.start, len(numbers))
                start, end = tasks[number][2:]
                found[split] += _import_task(part, start, end, folder, f"{split}/{number:05d}", tokenizer, notes)
    return found


def _import_task(
    part: levanter.Part, start: int, end: int, folder: str, task: str, tokenizer: Tokenizer, notes: ShardNotes
) -> list[Shard]:
    log = TaskLog(folder, task, partial(shard_sizes, dtype=id_type(tokenizer)))
    shards, _ = log.read()
    while (first := start + sum(shard["documents"] for shard in shards)) < end:
        offsets = part.ends(first, end)
        offsets = offsets[: np.searchsorted(offsets, offsets[0] + SHARD_TOKENS) + 1]
        documents = _converted(part.ids(offsets[0], offsets[-1]), offsets - offsets[0], tokenizer, part.path)
        shards.append(write_shard(folder, f"{task}-{len(shards):05d}", [documents], notes))
        log.write(shards, finished=False)
    return shards
