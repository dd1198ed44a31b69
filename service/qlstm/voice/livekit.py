"""The noise filter and the voice detector for LiveKit Agents. docs/voice.md is their manual."""

import asyncio
import time

import numpy as np
import soxr
from livekit import local_inference, rtc
from livekit.agents import vad

from qlstm.client import QlstmError
from qlstm.client.call_socket import check_strength
from qlstm.client.plans import DEFAULT_URL
from qlstm.voice.denoiser import Denoiser
from qlstm.voice.detector import WINDOW_SECONDS, Detector, Silero, window_size
from qlstm.voice.link import DEADLINE, Target
from qlstm.voice.turns import TurnRules, Turns

_AHEAD_SECONDS = 0.25  # Audio that is so far ahead of the clock is not live.


def _frame(audio: bytes, like: Denoiser | Detector) -> rtc.AudioFrame:
    return rtc.AudioFrame(audio, like.sample_rate, like.channels, len(audio) // (2 * like.channels))


def _fits(frame: rtc.AudioFrame, user: Denoiser | Detector) -> bool:
    return bool(frame.sample_rate == user.sample_rate and frame.num_channels == user.channels)


class _Burst:
    """The frames that come before the event loop next has its turn. A pre-connect buffer is one such burst."""

    def __init__(self) -> None:
        self.began, self.is_over = time.monotonic(), False
        try:
            asyncio.get_running_loop().call_soon(self._end)
        except RuntimeError:  # There is no loop to stall.
            self._end()

    def _end(self) -> None:
        self.is_over = True


class NoiseFilter(rtc.FrameProcessor[rtc.AudioFrame]):
    """For `noise_cancellation`. It serves one audio stream at a time."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        model: str = "dtln",
        api_key: str | None = None,
        deadline: float = DEADLINE,
        strength: float = 1.0,
    ) -> None:
        self._target, self.strength = Target(model, url, api_key, deadline), strength
        self._target.check("filter")  # LiveKit only logs what a filter raises later.
        self._denoiser: Denoiser | None = None
        self._enabled = True
        self._burst: _Burst | None = None
        self._other_format: _Burst | None = None  # In which frames of another format began
        self._audio_clock = 0.0  # When the audio so far would end, if it were live

    @property
    def strength(self) -> float:
        return self._strength

    @strength.setter
    def strength(self, value: float) -> None:
        self._strength = check_strength(value)

    @property
    def enabled(self) -> bool:
        return self._enabled

    @enabled.setter
    def enabled(self, value: bool) -> None:
        self._enabled = value
        if not value:
            self._close()

    def _process(self, frame: rtc.AudioFrame) -> rtc.AudioFrame:
        if not self._enabled or not self._is_live(frame):
            return frame
        if self._denoiser is None or not _fits(frame, self._denoiser):
            self._close()
            self._denoiser = Denoiser(self._target, frame.sample_rate, frame.num_channels)
            self._audio_clock = time.monotonic()
        self._audio_clock += frame.duration
        self._denoiser.strength = self._strength
        clean = _frame(self._denoiser.process(bytes(frame.data)), self._denoiser)
        clean.userdata.update(frame.userdata)
        return clean

    def _is_live(self, frame: rtc.AudioFrame) -> bool:
        """A pre-connect buffer is not. Cleaning its seconds of audio would stall the loop, so it passes through."""
        if self._burst is None or self._burst.is_over:
            self._burst = _Burst()
        if self._denoiser is None:
            return True
        if not _fits(frame, self._denoiser):  # A buffer often has its own rate, but a real change outlasts its burst.
            self._other_format = self._other_format or self._burst
            return self._other_format.is_over
        self._other_format, now = None, time.monotonic()
        return now - self._burst.began < self._target.deadline / 4 or self._audio_clock < now + _AHEAD_SECONDS

    def _close(self) -> None:
        denoiser, self._denoiser, self._other_format = self._denoiser, None, None
        if denoiser:
            denoiser.close()


def _load_silero() -> Silero:
    silero: Silero = local_inference.VAD().predict
    return silero


class VoiceDetector(vad.VAD):
    """For `vad`. Calls may share one, since each stream has its own call. It emits "error" once for each outage."""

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
        self._target.check("detect")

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


def _converted(audio: bytes, old: Detector, new: Detector) -> list[bytes]:
    """The windows of a turn's audio in another format, since LiveKit can only join frames of one."""
    samples = np.frombuffer(audio, np.int16).reshape(-1, old.channels)
    if old.channels != new.channels:
        samples = samples[:, [np.square(samples, dtype=float).sum(0).argmax()] * new.channels]
    data, size = soxr.resample(samples, old.sample_rate, new.sample_rate).tobytes(), window_size(new.sample_rate)
    return [data[start : start + 2 * new.channels * size] for start in range(0, len(data), 2 * new.channels * size)]


class _Stream(vad.VADStream):
    def __init__(self, parent: VoiceDetector, target: Target, rules: TurnRules) -> None:
        self._target, self._rules, self._turns = target, rules, Turns(rules)
        self._samples, self._seconds = 0, 0.0
        super().__init__(parent)

    async def _main_task(self) -> None:
        detector = None
        try:
            async for frame in self._input_ch:
                began = time.perf_counter()
                if isinstance(frame, rtc.AudioFrame):
                    if detector is None or not _fits(frame, detector):
                        detector = await self._change_format(detector, frame)
                    try:
                        await detector.feed(bytes(frame.data))
                    except QlstmError as refusal:  # Raising it would leave the agent deaf for the rest of the call.
                        self._report(refusal)
                    self._send_events(detector, began)
                elif detector is not None:  # A flush
                    await detector.flush()
                    self._send_events(detector, began)
                    self._turns = Turns(self._rules)
        finally:
            if detector:
                detector.link.close()

    async def _change_format(self, old: Detector | None, frame: rtc.AudioFrame) -> Detector:
        new = Detector(self._target, frame.sample_rate, frame.num_channels, _load_silero)
        if old is not None:
            began, unjudged = time.perf_counter(), await old.flush()
            old.link.close()
            self._send_events(old, began)
            self._samples += unjudged
            self._seconds += unjudged / old.sample_rate
            self._turns.replace_audio(_converted(self._turns.audio, old, new))
        return new

    def _report(self, error: QlstmError) -> None:
        self._vad.emit("error", error)  # type: ignore[arg-type]

    def _send_events(self, detector: Detector, began: float) -> None:
        if fault := detector.new_fault():
            self._report(fault)
        inference_seconds = (time.perf_counter() - began) / max(1, len(detector.judged))
        while detector.judged:
            self._judge(detector, *detector.judged.popleft(), inference_seconds)

    def _judge(self, detector: Detector, window: bytes, probability: float, inference_seconds: float) -> None:
        turns, size = self._turns, window_size(detector.sample_rate)
        self._samples += size
        self._seconds += size / detector.sample_rate

        def send(kind: vad.VADEventType, audio: bytes, speech: float, silence: float) -> None:
            event = vad.VADEvent(
                type=kind,
                samples_index=self._samples,
                timestamp=self._seconds,
                speech_duration=speech,
                silence_duration=silence,
                frames=[_frame(audio, detector)],
                probability=probability,
                inference_duration=inference_seconds,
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
