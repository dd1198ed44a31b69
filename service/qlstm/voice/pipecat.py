"""The noise filter and the voice detector for Pipecat. docs/voice.md is their manual."""

from contextlib import suppress

import numpy as np
from pipecat.audio.filters.base_audio_filter import BaseAudioFilter
from pipecat.audio.vad.vad_analyzer import VADAnalyzer, VADParams, VADState
from pipecat.frames.frames import FilterControlFrame, FilterEnableFrame, FilterUpdateSettingsFrame

from qlstm.client.call_socket import check_strength
from qlstm.client.plans import DEFAULT_URL
from qlstm.voice.denoiser import AsyncDenoiser
from qlstm.voice.detector import SILERO_RATE, Detector, Silero, window_size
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
        strength: float = 1.0,
    ) -> None:
        self._target, self._channels = Target(model, url, api_key, deadline), channels
        self._sample_rate = 0
        self._denoiser: AsyncDenoiser | None = None
        self.strength = strength

    @property
    def strength(self) -> float:
        return self._strength

    @strength.setter
    def strength(self, value: float) -> None:
        self._strength = check_strength(value)
        if self._denoiser:
            self._denoiser.strength = self._strength

    async def start(self, sample_rate: int) -> None:
        if self._denoiser and sample_rate == self._sample_rate:
            return
        await self.stop()
        self._sample_rate = sample_rate
        self._denoiser = denoiser = AsyncDenoiser(self._target, sample_rate, self._channels)
        denoiser.strength = self._strength
        await denoiser.link.start()

    async def stop(self) -> None:
        if denoiser := self._denoiser:
            self._denoiser = None
            denoiser.link.close()

    async def process_frame(self, frame: FilterControlFrame) -> None:
        if isinstance(frame, FilterEnableFrame):
            await (self.start(self._sample_rate) if frame.enable else self.stop())
        elif isinstance(frame, FilterUpdateSettingsFrame):
            self.strength = frame.settings.get("strength", self._strength)

    async def filter(self, audio: bytes) -> bytes:
        return audio if self._denoiser is None else await self._denoiser.filter(audio)


def _load_silero() -> Silero:
    from pipecat.audio.vad.silero import SileroVADAnalyzer  # ONNX Runtime is loaded only for an outage.

    analyzer = SileroVADAnalyzer()
    analyzer.set_sample_rate(SILERO_RATE)
    return lambda pcm: float(np.asarray(analyzer.voice_confidence(pcm.tobytes())).item())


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
        self._probability = 0.0

    def set_sample_rate(self, sample_rate: int) -> None:
        super().set_sample_rate(sample_rate)
        self._close()
        self._detector = Detector(self._target, sample_rate, 1, _load_silero)
        with suppress(RuntimeError):  # Without a running loop, the first frame opens the call.
            self._detector.link.open()

    def num_frames_required(self) -> int:
        return window_size(self.sample_rate)

    def voice_confidence(self, buffer: bytes) -> float:
        """`analyze_audio` passes a window on only once it has its probability."""
        return self._probability

    async def analyze_audio(self, buffer: bytes) -> VADState:
        """The processor makes an ErrorFrame of what this raises. It has passed the audio on by then."""
        if detector := self._detector:
            await detector.feed(buffer)
            if fault := detector.new_fault():
                raise ConnectionError(f"Pipecat's own Silero is used until {self._target.model} answers: {fault}")
            while detector.judged:
                (window, self._probability), before = detector.judged.popleft(), self._vad_state
                state = await super().analyze_audio(window)
                if state != before and state in (VADState.SPEAKING, VADState.QUIET):
                    break  # Pipecat sees one state for each frame, and must not miss a start or an end.
        return self._vad_state

    async def cleanup(self) -> None:
        self._close()
        await super().cleanup()

    def _close(self) -> None:
        if self._detector:
            self._detector.link.close()
