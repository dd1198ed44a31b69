"""The noise filter and the voice detector for Pipecat. docs/pipecat.md is their manual."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from pipecat.audio.filters.base_audio_filter import BaseAudioFilter
from pipecat.audio.vad.vad_analyzer import VADAnalyzer, VADParams, VADState
from pipecat.frames.frames import FilterControlFrame, FilterEnableFrame

from qlstm.client.plans import DEFAULT_URL
from qlstm.voice.denoiser import Denoiser
from qlstm.voice.detector import Detector, window_size
from qlstm.voice.link import DEADLINE, Target


class NoiseFilter(BaseAudioFilter):
    """For a transport's `audio_in_filter`. Pipecat tells a filter its rate, but not its channels."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        model: str = "dtln",
        api_key: str | None = None,
        deadline: float = DEADLINE,
        channels: int = 1,
    ) -> None:
        self._target, self._channels = Target(model, url, api_key, deadline), channels
        self._sample_rate = 0
        self._denoiser: Denoiser | None = None
        self._executor = ThreadPoolExecutor(1)  # The loop's own has too few threads for many calls that all wait.

    async def start(self, sample_rate: int) -> None:
        self._sample_rate = sample_rate
        self._denoiser = self._denoiser or Denoiser(self._target, sample_rate, self._channels)

    async def stop(self) -> None:
        if denoiser := self._denoiser:
            self._denoiser = None
            denoiser.link.close()

    async def process_frame(self, frame: FilterControlFrame) -> None:
        if isinstance(frame, FilterEnableFrame):
            await (self.start(self._sample_rate) if frame.enable else self.stop())

    async def filter(self, audio: bytes) -> bytes:
        if self._denoiser is None:
            return audio
        return await asyncio.get_running_loop().run_in_executor(self._executor, self._denoiser.process, audio)


class VoiceDetector(VADAnalyzer):
    """For `vad_analyzer`. Pipecat's own rules, in `params`, make turns of its probabilities."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        model: str = "silero-vad",
        api_key: str | None = None,
        deadline: float = DEADLINE,
        params: VADParams | None = None,
    ) -> None:
        super().__init__(params=params)
        self._target = Target(model, url, api_key, deadline)
        self._detector: Detector | None = None

    def set_sample_rate(self, sample_rate: int) -> None:
        super().set_sample_rate(sample_rate)
        self._close()
        self._detector = Detector(self._target, sample_rate)

    def num_frames_required(self) -> int:
        return window_size(self.sample_rate)

    def voice_confidence(self, buffer: bytes) -> float:
        return self._detector.probability(buffer) if self._detector else 0.0

    async def analyze_audio(self, buffer: bytes) -> VADState:
        state = await super().analyze_audio(buffer)
        if self._detector and (fault := self._detector.new_fault()):
            # The processor makes an ErrorFrame of it. It has passed the audio on by now.
            raise ConnectionError(f"no speech is detected until {self._target.model} answers: {fault}")
        return state

    async def cleanup(self) -> None:
        self._close()
        await super().cleanup()

    def _close(self) -> None:
        if self._detector:
            self._detector.link.close()
