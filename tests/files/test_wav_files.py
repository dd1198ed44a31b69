"""A WAV file is read whole whatever its header says, and mixing never silences it."""

import io

import numpy as np
import pytest
import soundfile

from qlstm.errors import InvalidInput
from qlstm.files.wav import mix, read_sound

SAMPLES = np.float32(np.random.default_rng(0).integers(-100, 100, 901) / 128)


def wav_of(samples, rate=16_000, subtype="PCM_16", **options):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, **{"format": "WAV", **options})
    return file.getvalue()


@pytest.mark.parametrize("kept", [0, 1, 300])
@pytest.mark.parametrize(
    ("subtype", "width", "options"),
    [("PCM_16", 2, {}), ("PCM_16", 2, {"endian": "BIG"}), ("PCM_16", 2, {"format": "RF64"}), ("FLOAT", 4, {})],
)
def test_samples_past_the_stated_length_are_read_with_a_note(kept, subtype, width, options):
    start, whole = (wav_of(each, subtype=subtype, **options) for each in (SAMPLES[:kept], SAMPLES))
    sound = read_sound(start + whole[len(whole) - (len(SAMPLES) - kept) * width :])
    np.testing.assert_array_equal(sound.channels[:, 0], SAMPLES)
    assert f"states {kept * width:,} bytes of samples, but {len(SAMPLES) * width:,} follow" in sound.notes[0]


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_U8", "PCM_24"])
@pytest.mark.parametrize("tail", [b"", b"LIST\4\0\0\0INFO", b"cue \4\0\0\0\0\0\0\0", b"TAG" + b"x" * 125, bytes(100)])
def test_what_follows_the_samples_is_not_taken_for_them(subtype, tail):
    sound = read_sound(wav_of(SAMPLES, subtype=subtype) + tail)
    np.testing.assert_array_equal(sound.channels[:, 0], SAMPLES)
    assert sound.notes == []


def test_a_header_written_to_a_pipe_states_the_greatest_length():
    data = wav_of(SAMPLES)
    np.testing.assert_array_equal(read_sound(data[:40] + b"\xff" * 4 + data[44:]).channels[:, 0], SAMPLES)


def test_joined_files_are_read_in_turn_if_they_are_alike():
    sound = read_sound(wav_of(SAMPLES[:300]) + wav_of(SAMPLES[300:601], subtype="PCM_U8") + wav_of(SAMPLES[601:]))
    np.testing.assert_array_equal(sound.channels[:, 0], SAMPLES)
    assert sound.notes == ["it is 3 WAV files joined, which were read one after another"]
    with pytest.raises(InvalidInput, match=r"2 WAV files joined, .* 16000 Hz and .* 8000 Hz"):
        read_sound(wav_of(SAMPLES) + wav_of(SAMPLES, 8000))


@pytest.mark.parametrize("other", [-SAMPLES, -0.7 * SAMPLES, 0.2 - SAMPLES + 0.1 * SAMPLES[::-1]])
def test_channels_that_cancel_are_refused(other):
    with pytest.raises(InvalidInput, match=r"cancel when mixed.*--channel"):
        mix(np.stack([SAMPLES, other], axis=1))


@pytest.mark.parametrize("channels", [[SAMPLES, SAMPLES[::-1]], [SAMPLES] + [0 * SAMPLES] * 7, [0 * SAMPLES] * 2])
def test_unrelated_or_silent_channels_are_mixed(channels):
    np.testing.assert_allclose(mix(np.stack(channels, axis=1)), np.mean(channels, axis=0))
