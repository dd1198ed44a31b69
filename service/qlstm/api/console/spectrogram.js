// A spectrogram: one Fourier transform for each column of pixels.

const SIZE = 512;
const BITS = Math.log2(SIZE);
const RANGE_DECIBELS = 80;
const TOP_DECIBELS = -15; // Of a full-scale sine. It is fixed, so that two pictures can be compared.
const RAMP = [[8, 8, 24], [60, 24, 110], [170, 50, 110], [245, 130, 60], [252, 245, 180]];

const table = (value) => Float32Array.from({ length: SIZE }, (_, index) => value(index));
const COS = table((index) => Math.cos((2 * Math.PI * index) / SIZE));
const SIN = table((index) => Math.sin((2 * Math.PI * index) / SIZE));
const REVERSED = table((index) => parseInt([...index.toString(2).padStart(BITS, "0")].reverse().join(""), 2));

/** A picture of samples `from` to `to`, with low frequencies at the bottom. It is clear past the last sample. */
export function spectrogram(samples, from, to, width) {
  const image = new ImageData(width, SIZE / 2);
  const [real, imaginary] = [new Float32Array(SIZE), new Float32Array(SIZE)];
  for (let column = 0; column < width; column++) {
    const centre = Math.floor(from + ((to - from) * (column + 0.5)) / width);
    if (centre >= samples.length) break;
    for (let at = 0; at < SIZE; at++) real[REVERSED[at]] = (samples[centre - SIZE / 2 + at] ?? 0) * (1 - COS[at]);
    transform(real, imaginary.fill(0));
    for (let bin = 0; bin < SIZE / 2; bin++) {
      const decibels = 10 * Math.log10((real[bin] ** 2 + imaginary[bin] ** 2) / (SIZE / 2) ** 2);
      paint(image, column, SIZE / 2 - 1 - bin, RAMP, 1 + (decibels - TOP_DECIBELS) / RANGE_DECIBELS);
    }
  }
  return image;
}

/** Gives a pixel the colour that lies `share` of the way along a ramp of [red, green, blue] colours. */
export function paint({ data, width }, column, row, ramp, share) {
  const place = Math.min(1, Math.max(0, share)) * (ramp.length - 1);
  const below = Math.min(Math.floor(place), ramp.length - 2);
  const pixel = 4 * (row * width + column);
  for (let at = 0; at < 3; at++) {
    data[pixel + at] = ramp[below][at] + (ramp[below + 1][at] - ramp[below][at]) * (place - below);
  }
  data[pixel + 3] = 255;
}

/** Radix 2, in place, on values in bit-reversed order. */
function transform(real, imaginary) {
  for (let half = 1; half < SIZE; half *= 2) {
    for (let start = 0; start < SIZE; start += 2 * half) {
      for (let a = start, b = start + half, turn = 0; a < start + half; a++, b++, turn += SIZE / (2 * half)) {
        const x = real[b] * COS[turn] + imaginary[b] * SIN[turn];
        const y = imaginary[b] * COS[turn] - real[b] * SIN[turn];
        real[b] = real[a] - x;
        imaginary[b] = imaginary[a] - y;
        real[a] += x;
        imaginary[a] += y;
      }
    }
  }
}
