import numpy as np
import pytest

from marin_assets import MarinError
from marin_assets.data.speech.audio import TooLong, decode_audio
from marin_assets.data.speech.recognition import word_errors, words_of
from marin_assets_tests.speech.clips import saved


def tone(rate, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050, 24_000, 44_100, 96_000])
@pytest.mark.parametrize(("kind", "subtype"), [("FLAC", "PCM_16"), ("WAV", "PCM_24"), ("WAV", "FLOAT")])
def test_any_rate_mono_or_stereo_gives_the_same_sound(rate, kind, subtype):
    apart = tone(rate, 1000) / 2
    for channels in (tone(rate), np.stack([tone(rate) + apart, tone(rate) - apart], axis=1)):
        samples = decode_audio(saved(channels, rate, kind, subtype), 24_000, 40)
        np.testing.assert_allclose(samples[500:-500], tone(24_000)[500:-500], atol=1e-3)


def test_what_lies_above_the_new_rate_is_filtered_out():
    assert np.abs(decode_audio(saved(tone(48_000, 15_000), 48_000), 24_000, 40))[500:-500].max() < 1e-3


def test_bad_and_endless_audio():
    for content in (b"", b"not audio", saved(tone(16_000))[:-2000], saved(np.zeros(0), kind="WAV")):
        with pytest.raises(MarinError, match="its audio"):
            decode_audio(content, 24_000, 40)
    with pytest.raises(TooLong):
        decode_audio(saved(np.zeros(16_000 * 600)), 24_000, 40)


@pytest.mark.parametrize(
    ("written", "errors"),
    [("It's a Cat, here.", 0), ("its a cat here", 1), ("a cat", 2), ("", 4), ("oh it's a cat cat here now", 3)],
)
def test_word_errors(written, errors):
    assert word_errors(words_of("IT'S A CAT HERE"), words_of(written)) == errors
