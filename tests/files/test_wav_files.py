"""A WAV file is read whole whatever its header says, and mixing never silences it."""

import io

import numpy as np
import pytest
import soundfile

from qlstm.errors import InvalidInput
from qlstm.files.audio_steps import mix
from qlstm.files.sound import measure_sound, read_sound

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


def test_a_tag_need_not_be_utf8():
    data = wav_of(SAMPLES)
    tagged = data[:36] + b"LIST\x10\0\0\0INFOINAM\4\0\0\0\xe9t\xe9\0" + data[36:]
    np.testing.assert_array_equal(read_sound(tagged).channels[:, 0], SAMPLES)


def test_a_header_written_to_a_pipe_states_the_greatest_length():
    data = wav_of(SAMPLES)
    np.testing.assert_array_equal(read_sound(data[:40] + b"\xff" * 4 + data[44:]).channels[:, 0], SAMPLES)


def test_joined_files_are_read_in_turn_if_they_are_alike():
    sound = read_sound(wav_of(SAMPLES[:300]) + wav_of(SAMPLES[300:601], subtype="PCM_U8") + wav_of(SAMPLES[601:]))
    np.testing.assert_array_equal(sound.channels[:, 0], SAMPLES)
    assert sound.notes == ["it is 3 files joined, which were read one after another"]
    with pytest.raises(InvalidInput, match=r"2 files joined, .* 16000 Hz and .* 8000 Hz"):
        read_sound(wav_of(SAMPLES) + wav_of(SAMPLES, 8000))


@pytest.mark.parametrize(("kind", "subtype"), [("MP3", "MPEG_LAYER_III"), ("OGG", "VORBIS"), ("OGG", "OPUS")])
def test_joined_compressed_files_are_read_in_turn(kind, subtype):
    data = b"".join(wav_of(np.tile(SAMPLES, count), subtype=subtype, format=kind) for count in (5, 7))
    assert len(read_sound(data).channels) == measure_sound(data, 1 << 20).length == 12 * len(SAMPLES)


@pytest.mark.parametrize("cut", [0, 5])
def test_an_mp3_file_that_states_no_length_is_read_whole(cut):
    """Its first frames are its largest, so a guess from those would be far too short."""
    data = wav_of(np.pad(np.tile(SAMPLES, 5), (0, 40_000)), subtype="MPEG_LAYER_III", format="MP3")
    data = data[data.index(data[:2], 100) : len(data) - cut]  # Without the frame that states the length
    assert 44_505 <= len(read_sound(data).channels) == measure_sound(data, 1 << 20).length < 47_000
    with pytest.raises(InvalidInput, match="too long"):
        measure_sound(data, 40_000)


def test_a_flac_file_that_states_no_length_is_read_whole():
    data = wav_of(SAMPLES, format="FLAC")
    data = data[:22] + bytes(4) + data[26:]
    assert measure_sound(data, 1 << 20).length == len(SAMPLES)
    np.testing.assert_array_equal(read_sound(data).channels[:, 0], SAMPLES)


@pytest.mark.parametrize("other", [-SAMPLES, -0.7 * SAMPLES, 0.2 - SAMPLES + 0.1 * SAMPLES[::-1]])
def test_channels_that_cancel_are_refused(other):
    with pytest.raises(InvalidInput, match=r"cancel when mixed.*--channel"):
        list(mix(np.array_split(np.stack([SAMPLES, other], axis=1), 3)))


@pytest.mark.parametrize("channels", [[SAMPLES, SAMPLES[::-1]], [SAMPLES] + [0 * SAMPLES] * 7, [0 * SAMPLES] * 2])
def test_unrelated_or_silent_channels_are_mixed(channels):
    (mixed,) = mix([np.stack(channels, axis=1)])
    np.testing.assert_allclose(mixed[:, 0], np.mean(channels, axis=0))
