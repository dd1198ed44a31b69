"""The noise filter and the voice detector for LiveKit Agents. docs/livekit.md is their manual."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from livekit import rtc
from livekit.agents import vad

from qlstm.client.plans import DEFAULT_URL
from qlstm.voice.denoiser import Denoiser
from qlstm.voice.detector import WINDOW_SECONDS, Detector, window_size
from qlstm.voice.link import DEADLINE, Target
from qlstm.voice.turns import TurnRules, Turns


def _frame(audio: bytes, like: Denoiser | Detector) -> rtc.AudioFrame:
    return rtc.AudioFrame(audio, like.sample_rate, like.channels, len(audio) // (2 * like.channels))


def _fits(frame: rtc.AudioFrame, user: Denoiser | Detector) -> bool:
    return bool(frame.sample_rate == user.sample_rate and frame.num_channels == user.channels)


class NoiseFilter(rtc.FrameProcessor[rtc.AudioFrame]):
    """For `noise_cancellation`. It serves one audio stream at a time."""

    def __init__(
        self, url: str = DEFAULT_URL, *, model: str = "dtln", api_key: str | None = None, deadline: float = DEADLINE
    ) -> None:
        self._target = Target(model, url, api_key, deadline)
        self._denoiser: Denoiser | None = None
        self._enabled = True

    @property
    def enabled(self) -> bool:
        return self._enabled

    @enabled.setter
    def enabled(self, value: bool) -> None:
        self._enabled = value
        if not value:
            self._close()

    def _process(self, frame: rtc.AudioFrame) -> rtc.AudioFrame:
        if not self._enabled:
            return frame
        if self._denoiser is None or not _fits(frame, self._denoiser):
            self._close()
            self._denoiser = Denoiser(self._target, frame.sample_rate, frame.num_channels)
        clean = _frame(self._denoiser.process(frame.data), self._denoiser)
        clean.userdata.update(frame.userdata)
        return clean

    def _close(self) -> None:
        if denoiser := self._denoiser:
            self._denoiser = None
            denoiser.link.close()


class VoiceDetector(vad.VAD):
    """For `vad`. Calls may share one, since each stream has its own session. It emits "error" once for each outage."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        model: str = "silero-vad",
        api_key: str | None = None,
        deadline: float = DEADLINE,
        activation_threshold: float = TurnRules.threshold,
        min_speech_duration: float = TurnRules.min_speech,
        min_silence_duration: float = TurnRules.min_silence,
        prefix_padding_duration: float = TurnRules.padding,
        max_buffered_speech: float = TurnRules.max_speech,
    ) -> None:
        super().__init__(capabilities=vad.VADCapabilities(update_interval=WINDOW_SECONDS))
        self._target = Target(model, url, api_key, deadline)
        self._rules = TurnRules(
            threshold=activation_threshold,
            min_speech=min_speech_duration,
            min_silence=min_silence_duration,
            padding=prefix_padding_duration,
            max_speech=max_buffered_speech,
        )

    @property
    def model(self) -> str:
        return self._target.model

    @property
    def provider(self) -> str:
        return "qlstm"

    @property
    def min_silence_duration(self) -> float:
        """LiveKit's turn detector checks it."""
        return self._rules.min_silence

    def stream(self) -> vad.VADStream:
        return _Stream(self, self._target, self._rules)


class _Stream(vad.VADStream):
    def __init__(self, parent: VoiceDetector, target: Target, rules: TurnRules) -> None:
        self._target, self._rules, self._turns = target, rules, Turns(rules)
        self._samples = 0
        self._executor = ThreadPoolExecutor(1)  # The loop's own has too few threads for many calls that all wait.
        super().__init__(parent)

    async def _main_task(self) -> None:
        detector, waiting = None, b""
        try:
            async for frame in self._input_ch:
                if not isinstance(frame, rtc.AudioFrame):  # A flush
                    self._turns, waiting = Turns(self._rules), b""
                    continue
                detector = detector or Detector(self._target, frame.sample_rate, frame.num_channels)
                if not _fits(frame, detector):
                    detector.link.close()
                    detector, waiting = Detector(self._target, frame.sample_rate, frame.num_channels), b""
                waiting += bytes(frame.data)
                size = 2 * detector.channels * window_size(detector.sample_rate)
                while len(waiting) >= size:
                    await self._judge(detector, waiting[:size])
                    waiting = waiting[size:]
        finally:
            self._executor.shutdown(wait=False)
            if detector:
                detector.link.close()

    async def _judge(self, detector: Detector, window: bytes) -> None:
        began, turns = time.perf_counter(), self._turns
        probability = await asyncio.get_running_loop().run_in_executor(self._executor, detector.probability, window)
        if fault := detector.new_fault():  # Raising it would leave the agent deaf for the rest of the call.
            self._vad.emit("error", fault)  # type: ignore[arg-type]
        self._samples += window_size(detector.sample_rate)

        def send(kind: vad.VADEventType, audio: bytes, speech: float, silence: float) -> None:
            event = vad.VADEvent(
                type=kind,
                samples_index=self._samples,
                timestamp=self._samples / detector.sample_rate,
                speech_duration=speech,
                silence_duration=silence,
                frames=[_frame(audio, detector)],
                probability=probability,
                inference_duration=time.perf_counter() - began,
                speaking=turns.speaking,
                raw_accumulated_speech=turns.speech_run,
                raw_accumulated_silence=turns.silence_run,
            )
            self._event_ch.send_nowait(event)

        before = turns.duration + WINDOW_SECONDS
        changed = turns.add(window, probability)
        durations = (turns.duration, 0.0) if turns.speaking else (0.0, turns.duration)
        send(vad.VADEventType.INFERENCE_DONE, window, *durations)
        if changed and turns.speaking:
            send(vad.VADEventType.START_OF_SPEECH, turns.audio, *durations)
        elif changed:
            send(vad.VADEventType.END_OF_SPEECH, turns.audio, before - turns.duration, turns.duration)
