"""From the bytes of an audio file to one channel at a given rate."""

import io

import numpy as np
import soundfile
import soxr

from marin_assets.data.readers.records import RecordError

_BLOCK_FRAMES = 1 << 16


class TooLong(Exception):
    pass


def decode_audio(content: bytes, rate: int, max_seconds: float) -> np.ndarray:
    """Any format of libsndfile's, such as FLAC, WAV, Ogg or MP3. Channels are averaged."""
    blocks, frames = [], 0
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            # A header may lack the length, or be wrong about it, so this counts what is really there.
            while len(block := file.read(_BLOCK_FRAMES, "float32", always_2d=True)):
                if (frames := frames + len(block)) > max_seconds * file.samplerate:
                    raise TooLong
                blocks.append(block.mean(axis=1))
    except soundfile.LibsndfileError as error:
        raise RecordError(f"its audio cannot be decoded: {error.error_string}") from None
    if not blocks or not np.isfinite(samples := np.concatenate(blocks)).all():
        raise RecordError("its audio is empty, or holds samples that are not numbers.")
    return samples if file.samplerate == rate else soxr.resample(samples, file.samplerate, rate)
