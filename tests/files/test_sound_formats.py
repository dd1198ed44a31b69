"""Each format is known by its content, and read whole or refused."""

import io

import numpy as np
import pytest
import soundfile

from encoded_audio import encoded
from qlstm.errors import InvalidInput
from qlstm.files.sound import measure_sound, read_sound

RATE = 48_000
TONE = 0.4 * np.sin(np.arange(3 * RATE) / 17) * np.hanning(3 * RATE)
FILES = {
    "flac": encoded(TONE, "flac", "flac"),
    "mp3": encoded(TONE, "mp3", "libmp3lame"),
    "opus": encoded(TONE, "ogg", "libopus", page_duration="100000"),
    "m4a": encoded(TONE, "ipod", "aac"),
    "alac": encoded(TONE, "ipod", "alac"),
    "webm": encoded(TONE, "webm", "libopus"),
}
LIVE = {
    "mp3": encoded(TONE, "mp3", "libmp3lame", piped=True),
    "aac": encoded(TONE, "adts", "aac", piped=True),
    "webm": encoded(TONE, "webm", "libopus", piped=True, live="1"),
    "mp4": encoded(TONE, "mp4", "aac", piped=True, movflags="empty_moov", frag_duration="500000"),
}


@pytest.mark.parametrize("name", FILES)
def test_the_samples_line_up_with_what_was_recorded(name):
    sound = read_sound(FILES[name])
    assert (sound.rate, sound.notes) == (RATE, []) and len(sound.channels) < len(TONE) + 1024
    np.testing.assert_allclose(sound.channels[: len(TONE), 0], TONE, atol=0.05)


@pytest.mark.parametrize("data", [*FILES.values(), *LIVE.values()], ids=[*FILES, *LIVE])
def test_joined_files_are_all_read(data):
    length = len(read_sound(data).channels)
    assert len(TONE) <= length < len(TONE) + 4096
    assert len(read_sound(data * 2).channels) == measure_sound(data * 2, 1 << 20).length == 2 * length


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_lost_its_middle_is_refused(name):
    data = FILES[name]
    with pytest.raises(InvalidInput, match="damaged"):
        read_sound(data[: len(data) // 3] + data[-len(data) // 3 :])


@pytest.mark.parametrize("name", ["flac", "mp3", "m4a", "webm"])
def test_a_file_that_is_shorter_than_it_states_is_refused(name):
    with pytest.raises(InvalidInput, match="cut short"):
        read_sound(FILES[name][: len(FILES[name]) // 2])


@pytest.mark.parametrize(
    ("kind", "subtype", "channels", "length"),
    [
        ("OGG", "VORBIS", 8, 4505),
        ("OGG", "VORBIS", 1, 48_000),
        ("OGG", "VORBIS", 2, 144_000),
        ("WAV", "DOUBLE", 12, 99),
        ("AIFF", "PCM_24", 2, 99),
    ],
)
def test_channels_and_length_are_kept(kind, subtype, channels, length):
    soundfile.write(file := io.BytesIO(), np.tile(TONE[:length, None], channels), 16_000, subtype, format=kind)
    np.testing.assert_allclose(
        read_sound(file.getvalue()).channels, soundfile.read(io.BytesIO(file.getvalue()), always_2d=True)[0], atol=1e-4
    )


@pytest.mark.parametrize("second", ["mp3", "opus", "m4a", "webm"])
@pytest.mark.parametrize("first", [encoded(TONE, "wav", "pcm_s16le"), FILES["flac"], FILES["mp3"]], ids=range(3))
def test_joined_files_of_two_formats_are_both_read(first, second):
    assert len(read_sound(first + FILES[second]).channels) == len(TONE) + len(read_sound(FILES[second]).channels)


def test_padding_around_an_mp3_file_is_left_out():
    sound = read_sound(b"ID3\3" + bytes(900) + FILES["mp3"] + bytes(3000))
    np.testing.assert_allclose(sound.channels[: len(TONE), 0], TONE, atol=0.05)


def test_a_hole_in_a_file_that_states_no_length_is_refused():
    data, third = LIVE["webm"], len(LIVE["webm"]) // 3
    with pytest.raises(InvalidInput, match="damaged"):
        read_sound(data[:third] + bytes(third // 2) + data[third + third // 2 :])


def test_a_second_track_is_not_left_out():
    with pytest.raises(InvalidInput, match="2 audio track"):
        read_sound(encoded(TONE[:4800], "matroska", "flac", tracks=2))


@pytest.mark.parametrize(
    "text",
    ["ffconcat version 1.0\nfile a.flac\n", "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\na.flac\n#EXT-X-ENDLIST\n"],
)
def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.flac").write_bytes(FILES["flac"])
    with pytest.raises(InvalidInput, match="not a recording"):
        read_sound(text.encode())
