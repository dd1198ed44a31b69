"""The ready-made models. Each is built from its makers' files as a user would build one: see docs/graphs.md."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qlstm.convert import Options, convert_file
from qlstm.convert.deepfilternet import deepfilternet3
from qlstm.convert.downloads import InArchiveOnGitHub, InWheel, MakersFile, OnGitHub, download
from qlstm.convert.quantize import quantize
from qlstm.errors import InvalidInput
from qlstm.model import Graph, Model


def silero_vad(folder: Path) -> Model:
    # The file takes 576 samples, of which the first 64 repeat the end of the step before.
    return convert_file(folder / "silero_vad_16k_sequence.onnx", Options(hop=512)).with_audio(16000)


def silero_vad_8k(folder: Path) -> Model:
    options = Options(constants={"sr": 8000}, shapes={"input": (1, 32 + 256)}, hop=256)
    return convert_file(folder / "silero_vad.onnx", options).with_audio(8000)


def dtln(folder: Path) -> Model:
    """The first stage masks a block's spectrum, and the second cleans the block that this gives."""
    block, hop = 512, 128
    first = convert_file(folder / "model_1.onnx", Options(states={"input_3": "tf_op_layer_stack_2"}))
    second = convert_file(folder / "model_2.onnx", Options(states={"input_5": "tf_op_layer_stack_5"}))

    graph = Graph()
    spectrum = graph.stft(graph.input("input", hop), block)
    mask = graph.apply(first, graph.map("Hypot", spectrum[:, 0], spectrum[:, 1]))
    cleaned = graph.apply(second, graph.irfft(spectrum * mask[:, None], block))
    graph.output("output", graph.overlap_add(cleaned, hop))
    return graph.model(sample_rate=16000, lag=block - hop)


def gtcrn(folder: Path) -> Model:
    """The file cleans one frame of a spectrum, and passes three caches from frame to frame."""
    block, hop = 512, 256
    caches = {name: f"{name}_out" for name in ("conv_cache", "tra_cache", "inter_cache")}
    network = convert_file(folder / "gtcrn_simple.onnx", Options(states=caches))
    window = np.sin(np.pi * np.arange(block) / block)  # the square root of a periodic Hann window

    graph = Graph()
    cleaned = graph.apply(network, graph.stft(graph.input("input", hop), block, window))
    graph.output("output", graph.istft(cleaned, block, hop, window))
    return graph.model(sample_rate=16000, lag=block - hop)


@dataclass(frozen=True)
class Recipe:
    files: tuple[MakersFile, ...]
    make: Callable[[Path], Model]  # from a folder that holds the files
    lstm_precision: str | None = None

    @staticmethod
    def named(name: str) -> "Recipe":
        if name not in RECIPES:
            raise InvalidInput(f"there is no ready-made model {name!r}; expected {', '.join(RECIPES)}")
        return RECIPES[name]

    def download(self) -> dict[str, bytes]:
        return download(self.files)

    def read_from(self, folder: Path) -> dict[str, bytes]:
        return {file.name: file.read_from(folder) for file in self.files}

    def float_model(self, files: Mapping[str, bytes]) -> Model:
        with tempfile.TemporaryDirectory() as folder:
            for name, data in files.items():
                Path(folder, name).write_bytes(data)
            return self.make(Path(folder))

    def build(self, files: Mapping[str, bytes], precision: str | None = None) -> Model:
        """In the recipe's own precision, unless another is named."""
        model = self.float_model(files)
        if precision:
            return quantize(model, precision)
        return quantize(model, self.lstm_precision, only={"lstm"}) if self.lstm_precision else model


def _of_silero(name: str, sha256: str) -> MakersFile:
    return InWheel(requirement="silero-vad==6.3", path=f"silero_vad/data/{name}", sha256=sha256)


def _of_dtln(name: str, sha256: str) -> MakersFile:
    commit = "1de1f15a8b5b7e1c44905618ff2ef70ca8277fbc"
    return OnGitHub(repository="breizhn/DTLN", commit=commit, path=f"pretrained_model/{name}", sha256=sha256)


def _of_gtcrn(name: str, sha256: str) -> MakersFile:
    commit = "3862c44808dca492ea5a8a145d2dc2a1028d08c8"
    return OnGitHub(repository="Xiaobin-Rong/gtcrn", commit=commit, path=f"stream/onnx_models/{name}", sha256=sha256)


def _of_deepfilternet(name: str, sha256: str) -> MakersFile:
    return InArchiveOnGitHub(
        repository="Rikorose/DeepFilterNet",
        commit="d375b2d8309e0935d165700c91da9de862a99c31",
        archive="models/DeepFilterNet3_onnx.tar.gz",
        path=f"tmp/export/{name}",
        sha256=sha256,
    )


RECIPES = {
    "silero-vad": Recipe(
        (
            _of_silero(
                "silero_vad_16k_sequence.onnx", "b8918bcf4e9e13870dd43a6eda22ab4faaa0afcb22b9c7cd6bc85900d30cffca"
            ),
        ),
        silero_vad,
        # Its LSTM's input grows with the audio's level, so no calibrated range fits both loud and quiet calls.
        lstm_precision="int8-weights",
    ),
    "silero-vad-8k": Recipe(
        (_of_silero("silero_vad.onnx", "f6f4407b41e05e277e7f5cfd9b9ae957b1dfe763c6076a934734c0b448e09b31"),),
        silero_vad_8k,
    ),
    "dtln": Recipe(
        (
            _of_dtln("model_1.onnx", "22b91cae3855e5a0620e66a917ca6c82c58db0e842c770f58d86751c5e8d4ae3"),
            _of_dtln("model_2.onnx", "e20c92f9233fccf29cddf86970d0d0161a03aebccc26d6f4d5639c4d5ec2e639"),
        ),
        dtln,
    ),
    "gtcrn": Recipe(
        (_of_gtcrn("gtcrn_simple.onnx", "b4718df6228e7bdf1a8a435cf98f838636eb2fd331acabf86ba87c5192ebcb87"),), gtcrn
    ),
    "deepfilternet3": Recipe(
        (
            _of_deepfilternet("enc.onnx", "7c5399d3da8a50ebef1c1a0ae421b33376aa5e45d0e92df16da7e83c9c131916"),
            _of_deepfilternet("erb_dec.onnx", "ab669a1d10afe20911728b33053a452071042317a90581092b325da7b2f9d895"),
            _of_deepfilternet("df_dec.onnx", "23114ce3b0f6464b763ee62f7bb8aab6b2a129a21eabd5bcfe59413db05f278a"),
        ),
        deepfilternet3,
    ),
}
