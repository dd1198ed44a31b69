"""Strings of English digits, spoken by espeak-ng or flite. A voice is named `program:voice`."""

from __future__ import annotations

import io
import subprocess

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

RATE = 16000
DIGITS = ("ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE")

_ACCENTS = ("en", "en-us", "en-us-nyc", "en-029", "en-gb-scotland", "en-gb-x-rp", "en-gb-x-gbclan", "en-gb-x-gbcwmd")
_VARIANTS = (
    *("m1", "m2", "m3", "m4", "m5", "m6", "m8", "f1", "f2", "f3", "f5", "klatt", "klatt2", "klatt3", "klatt4"),
    *("Alex", "Andy", "Annie", "Denis", "Gene", "Lee", "Michael", "adam", "anika", "aunty", "belinda", "benjamin"),
    *("boris", "croak", "david", "edward", "grandma", "grandpa", "iven", "john", "linda", "max", "paul", "quincy"),
    *("robert", "steph", "travis", "victor", "whisper", "zac"),
)
TRAINING_VOICES = (
    *(f"espeak-ng:{accent}+{variant}" for accent in _ACCENTS for variant in _VARIANTS),
    *("flite:kal", "flite:kal16", "flite:awb", "flite:slt"),
)
# The first two are other timbres of a synthesiser that training heard. The last is built from another person's speech.
HELD_OUT_VOICES = ("espeak-ng:en-us+f4", "espeak-ng:en+m7", "flite:rms")


def spoken_digits(voice: str, seed: int, count: int = 5, pause: float = 0.5) -> tuple[NDArray[np.float32], list[str]]:
    """Speak `count` digits in one breath, between two silences of `pause` seconds. Return 16 kHz samples and the words.

    The seed chooses the digits, the speed, the pitch and the intonation.
    """
    random = np.random.default_rng(seed)
    words = [DIGITS[digit] for digit in random.integers(10, size=count)]
    text = " ".join(words).lower() + random.choice([".", ",", "?"])
    speed, pitch = random.uniform(0.75, 1.2), random.uniform(0.8, 1.25)
    program, name = voice.split(":")
    if program == "flite":
        settings = ["--setf", f"duration_stretch={1 / speed}", "--setf", f"f0_shift={pitch}"]
        command = [program, "-voice", name, *settings, "-t", text, "-o", "/dev/stdout"]
    else:
        command = [program, "-v", name, "-s", f"{165 * speed:.0f}", "-p", f"{100 * pitch - 50:.0f}", "--stdout", text]
    wave = subprocess.run(command, capture_output=True, check=True, timeout=60).stdout
    samples, rate = soundfile.read(io.BytesIO(wave), dtype="float32")
    samples = soxr.resample(samples, rate, RATE).clip(-1, 1)
    audible = np.flatnonzero(np.abs(samples) > 0.01 * np.abs(samples).max())
    return np.pad(samples[audible[0] : audible[-1] + 1], round(pause * RATE)), words
