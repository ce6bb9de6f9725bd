"""Opening a run's token caches: their tokenizer, and their batches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from marin_assets.data.batches import TrainingBatches, as_rows
from marin_assets.data.packed_chats import PackedChats
from marin_assets.data.token_cache import TokenStream, read_manifest
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.errors import MarinError
from marin_assets.training.config import TrainingSettings
from marin_assets.training.data_schedule import DataPlan, DataSchedule, Fork, schedule_data
from marin_assets.training.data_settings import Cache, DataSettings


class Vocabulary(NamedTuple):
    tokenizer: Tokenizer
    is_post_training: bool = False
    end_of_turn_id: int | None = None
    special_ids: tuple[int, ...] = ()
    """The added tokens that chats, pairs or prompts use."""


def shared_vocabulary(
    caches: Sequence[Cache], validation: Sequence[Cache], path_of: Callable[[Cache], str], log: Callable[[str], None]
) -> Vocabulary:
    """That of a cache of chats if there is one, since its template and new tokens go into the export."""
    manifests = {cache: read_manifest(path_of(cache)) for cache in [*caches, *validation]}
    masked = [cache for cache in caches if "content" in manifests[cache]]
    chats = [cache for cache in masked if manifests[cache]["end_of_turn_id"] is not None]
    leader = max(chats or masked or caches[:1], key=lambda cache: manifests[cache]["vocab_size"])
    tokenizer = Tokenizer.from_folder(path_of(leader))
    for cache in (cache for cache in manifests if manifests[cache]["tokenizer"] != manifests[leader]["tokenizer"]):
        if not masked or not Tokenizer.from_folder(path_of(cache)).shares_ids_with(tokenizer):
            raise MarinError(
                f"{leader} and {cache} come from different tokenizers, so their ids mean different things. "
                "Tokenize both with the same one."
            )
    for cache in (cache for cache in chats if cache != leader):
        if Tokenizer.from_folder(path_of(cache)).settings.get("chat_template") != tokenizer.settings.get(
            "chat_template"
        ):
            log(f"warning: {leader} and {cache} have different chat templates. The model gets that of the first.")
    special_ids = tuple(sorted({id_ for cache in masked for id_ in manifests[cache]["special_ids"]}))
    return Vocabulary(tokenizer, bool(masked), manifests[leader].get("end_of_turn_id"), special_ids)


class TokenData(NamedTuple):
    batches: TrainingBatches
    schedule: DataSchedule
    counts: dict[str, int]
    """Of conversations, if there are chats."""
    warnings: list[str]


def open_token_data(
    data: DataSettings, settings: TrainingSettings, path_of: Callable[[Cache], str], fork: Fork | None = None
) -> TokenData:
    seq_len, streams = settings.seq_len, [TokenStream(path_of(cache), "train") for cache in data.caches]
    names = list(map(str, data.caches))
    for name in (name for name, stream in zip(names, streams, strict=True) if stream.content == "preferences"):
        raise MarinError(f"{name} holds preference pairs. Those are for `train_dpo`.")
    sources, warnings = [as_rows(stream, seq_len) for stream in streams], []
    chats = {name: source for name, source in zip(names, sources, strict=True) if isinstance(source, PackedChats)}
    for name, packed in chats.items():
        if not packed.conversations:
            raise MarinError(f"no conversation of {name} has a token to learn within seq_len={seq_len}. Raise seq_len.")
        if packed.cut or packed.dropped:
            warnings.append(
                f"{packed.cut + packed.dropped:,} conversations of {name} are longer than seq_len={seq_len}: "
                f"{packed.cut:,} lose their end, and {packed.dropped:,} are dropped, as nothing to learn is left"
            )
    # Neighbouring rows of chats are alike in length and lie apart in the cache, so blocks of them would only do harm.
    blocks = {name: data.shuffle_block for name in names if data.shuffle_block and name not in chats}
    if data.shuffle_block and not blocks:
        warnings.append("shuffle_block changes nothing here: it is for plain text, and chats are shuffled row by row")
    mixtures = [(0, data.datasets), *((stage.start, stage.datasets) for stage in data.stages)]
    plan = DataPlan(
        length=data,
        mixtures=[(start, {str(cache): weight for cache, weight in each.items()}) for start, each in mixtures],
        batch_sizes=[(0, settings.batch_size), *((stage.start, stage.batch_size) for stage in settings.batch_stages)],
        sizes=dict(zip(names, map(len, sources), strict=True)),
        seed=settings.seed,
        ends_with_epoch=bool(chats),
        blocks=blocks,
    )
    schedule = schedule_data(plan, fork)
    for (name, epochs), stream in zip(schedule.epochs().items(), streams, strict=True):
        if epochs and stream.num_tokens < seq_len and name not in chats:
            raise MarinError(
                f"{name} has {stream.num_tokens:,} tokens, fewer than one sequence of seq_len={seq_len}. "
                "Use more text or a shorter seq_len."
            )
    counts = {
        "conversations": sum(packed.conversations for packed in chats.values()),
        "conversations_cut": sum(packed.cut for packed in chats.values()),
        "conversations_dropped": sum(packed.dropped for packed in chats.values()),
    }
    by_name = dict(zip(names, sources, strict=True))
    batches = TrainingBatches(by_name, schedule.draws, schedule.row_of_draw, seq_len, streams[0].path, blocks)
    return TokenData(batches, schedule, counts if chats else {}, warnings)
