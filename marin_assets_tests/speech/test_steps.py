import json
import re

import numpy as np
import pytest

from marin_assets import (
    AdamConfig,
    GrugConfig,
    TokenizedCache,
    adopt,
    encode_audio,
    tokenized,
    train_lm,
    train_tokenizer,
    transcribe,
)
from marin_assets.data.speech.audio import decode_audio
from marin_assets_tests.curation.corpora import kept, removed
from marin_assets_tests.speech.clips import librispeech, save_small_mimi, saved, speak
from marin_assets_tests.support.project import VERSION

pytestmark = pytest.mark.slow

TEXTS = ["red ball", "the old farmer sings", "three apples", "a wooden boat"]


@pytest.fixture(scope="module")
def mimi(tmp_path_factory):
    return save_small_mimi(tmp_path_factory.mktemp("mimi"))


def test_codes_are_mimis_own_each_codebook_has_its_range_and_a_model_learns_to_transcribe(project, mimi):
    import torch
    from transformers import MimiModel

    project.write("clips.parquet", librispeech(TEXTS * 5))
    clips = encode_audio("clips", "clips.parquet", VERSION, model=mimi, codebooks=3)
    bpe = train_tokenizer("bpe", clips, 270, VERSION, text_key="transcript", added_tokens=clips / "audio.tokens")
    tokens = tokenized("tokens", clips, bpe, VERSION)
    shape, optimizer = GrugConfig(128, 64, 128, 2, 2, 2), AdamConfig(learning_rate=5e-3)
    model = train_lm(
        "model", VERSION, model=shape, optimizer=optimizer, datasets={tokens: 1}, batch_size=4, num_train_steps=150
    )
    project.build(heard := transcribe("heard", model, clips, VERSION, limit=4, max_tokens=30))

    samples = torch.from_numpy(decode_audio(saved(speak(TEXTS[0])), 24_000, 40))
    codes = MimiModel.from_pretrained(mimi).encode(samples[None, None], num_quantizers=3).audio_codes[0].T.numpy()
    assert len(np.unique(codes)) > 5
    first = json.loads((project.path(bpe) / "artifact.json").read_text())["summary"]["vocab_size"] - 3 * 64 - 1
    expected = [*(codes + first + 64 * np.arange(3)).ravel(), first + 3 * 64]
    assert TokenizedCache.open(project.path(tokens))[0][: len(expected)].tolist() == expected
    results = json.loads((project.path(heard) / "results.json").read_text())
    assert results == {"word_error_rate": 0, "errors": 0, "words": 11, "clips": 4}


def test_a_folder_of_files_and_neighbours_that_change_no_clips_codes(project, mimi):
    project.write("alone.parquet", librispeech(TEXTS[:1]))
    project.write("clips/long.wav", saved(np.stack([speak(TEXTS[1] * 3)] * 2, axis=1), 44_100, "WAV"))
    project.write("clips/inner/short.flac", saved(speak(TEXTS[0])))
    project.write("clips/endless.flac", saved(np.zeros(16_000 * 41)))
    project.write("clips/broken.wav", b"RIFF")
    project.write("outside.flac", saved(speak(TEXTS[0])))
    names = ["long.wav", "inner/short.flac", "endless.flac", "broken.wav", "../outside.flac"]
    project.write("clips/metadata.csv", "id;Audio;Text\n" + "".join(f"{name};{name};RED BALL\n" for name in names))
    table = adopt("folder", "clips", VERSION)
    assert re.match(
        r"broken\.wav: its audio cannot be decoded", project.error(encode_audio("a", table, "dev", model=mimi))
    )
    among = encode_audio("a", table, "dev", model=mimi, skip_bad_records=True)
    project.build(among, alone := encode_audio("b", "alone.parquet", VERSION, model=mimi))
    assert kept(project, among)["inner/short.flac"]["text"] == kept(project, alone)["19-198-0000"]["text"]
    assert [reason for reason, _ in removed(project, among).values()] == ["too_long", "bad_clip", "bad_clip"]
