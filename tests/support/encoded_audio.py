"""Recordings in the formats that phones and browsers make."""

import io

import av
import numpy as np


class _Pipe(io.BytesIO):
    def seekable(self):
        return False


def encoded(samples, container, codec, rate=48_000, *, piped=False, tracks=1, layout="mono", **options):
    file = _Pipe() if piped else io.BytesIO()
    with av.open(file, "w", container, options=options) as output:
        for track in [output.add_stream(codec, rate, layout=layout) for _ in range(tracks)]:
            frame = av.AudioFrame.from_ndarray(np.float32(samples).reshape(1, -1), "flt", layout)
            frame.sample_rate, frame.pts = rate, 0
            output.mux([*track.encode(frame), *track.encode(None)])
    return file.getvalue()
