"""How much quieter denoisers make DTMF tones: `python -m benchmarks.key_tones BUNDLE...`."""

import argparse
import subprocess
import tempfile
from collections.abc import Sequence
from importlib.resources import files
from itertools import product
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.server import QLSTM
from qlstm.model import Array

KEYS = list(product((697, 770, 852, 941), (1209, 1336, 1477)))  # In Hz
SPEECH_SECONDS, TONE_SECONDS, AMPLITUDE = 3, 0.1, 0.1


def decibels_lost(bundle: Path, presses: Sequence[Sequence[tuple[int, int]]]) -> Array:
    """For every key. Each list of keys follows the sample's speech in a recording of its own."""
    speech, rate = soundfile.read(str(files("qlstm.api") / "console/sample.wav"))
    speech, times = speech[: SPEECH_SECONDS * rate], np.arange(round(TONE_SECONDS * rate)) / rate
    tones = AMPLITUDE * np.sin(2 * np.pi * np.multiply.outer(presses, times)).sum(axis=2)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.wav") for number in range(len(presses))]
        for path, keys in zip(paths, tones, strict=True):
            after_pauses = np.pad(keys, ((0, 0), (len(times), 0))).ravel()
            soundfile.write(path, np.concatenate([speech, after_pauses]), rate, "FLOAT")
        (output := Path(folder, "cleaned")).mkdir()
        subprocess.run([*QLSTM, "run", bundle, *paths, "-o", output], check=True, stdout=subprocess.DEVNULL)
        cleaned = np.stack([soundfile.read(output / path.name)[0][len(speech) :] for path in paths])
    heard = cleaned.reshape(*tones.shape[:2], 2, -1)[:, :, 1]
    lost: Array = 10 * np.log10(np.square(tones).sum(axis=2) / np.square(heard).sum(axis=2))
    return lost


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.key_tones", description=__doc__)
    parser.add_argument("bundles", nargs="+", type=Path)
    bundles = parser.parse_args().bundles
    print("| | " + " | ".join(f"`{bundle.stem}`" for bundle in bundles) + " |\n|---|" + "---|" * len(bundles))
    for label, presses in {"One key after speech": [[key] for key in KEYS], "All 12 keys in a row": [KEYS]}.items():
        losses = [decibels_lost(bundle, presses) for bundle in bundles]
        cells = [f"{np.median(each):.0f} dB, {each.min():.0f} to {each.max():.0f}" for each in losses]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
