"""Write the noisy speech that the console offers as its sample. It needs flite.

Run it from the repository's root: `python scripts/make_sample.py`.
"""

from __future__ import annotations

import io
import subprocess
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

SAMPLE = Path("service/qlstm/api/console/sample.wav")
RATE = 16000
# Digits suit the tests' recogniser too, and the pause between the phrases gives a detector two turns.
PHRASES = ("three one four", "one five nine")
SIGNAL_TO_NOISE_DB = 10


def speak(phrase: str) -> NDArray[np.float64]:
    command = ["flite", "-voice", "slt", "-t", phrase, "-o", "/dev/stdout"]
    wave = subprocess.run(command, capture_output=True, check=True, timeout=60).stdout
    return np.asarray(soundfile.read(io.BytesIO(wave))[0])


def fan_noise(count: int) -> NDArray[np.float64]:
    """Return pink noise of unit power, without the rumble below 100 Hz that small speakers cannot play."""
    hertz = np.fft.rfftfreq(count, 1 / RATE)
    white = np.fft.rfft(np.random.default_rng(0).normal(size=count))
    noise = np.fft.irfft(white * (hertz >= 100) / np.sqrt(hertz + 1), count)
    return np.asarray(noise / noise.std())


def main() -> None:
    phrases = [speak(phrase) for phrase in PHRASES]
    speech = np.concatenate([np.pad(phrase, RATE // 2) for phrase in phrases])
    noisy = speech + fan_noise(len(speech)) * np.concatenate(phrases).std() * 10 ** (-SIGNAL_TO_NOISE_DB / 20)
    soundfile.write(SAMPLE, 0.7 * noisy / np.abs(noisy).max(), RATE, subtype="PCM_16")


if __name__ == "__main__":
    main()
