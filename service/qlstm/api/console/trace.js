// A result's pictures, on one time axis: output over waveform, spectrograms and cell state. A `view` is the steps
// [from, to] that they show.

import { brief, byId, colour, setText, stroke, surface } from "./page.js";
import { paint, spectrogram } from "./spectrogram.js";

export const MARGIN = { left: 44, right: 4, top: 8, bottom: 24 };
export const SERIES_COLOURS = 6;
const HEAT_SCALE_COLUMNS = 32;

export const plotWidth = () => byId("plot").clientWidth - MARGIN.left - MARGIN.right;

/** `chosen` lists the outputs to draw, unless the model gives audio. */
export function drawResult(result, view, chosen) {
  if (plotWidth() < 1) return;
  drawPlot(result, view, chosen);
  if (result.hasCells) drawHeat(result, view);
  if (!result.model.gives_audio) return;
  const [from, to] = view.map((step) => step * result.hop);
  const labels = [`${brief(result.model.sample_rate / 2000)} kHz`, "0"];
  drawImage("input-spectrogram", spectrogram(result.inputSound, from, to, plotWidth()), labels);
  drawImage("output-spectrogram", spectrogram(result.outputSound, from, to, plotWidth()), labels);
}

function drawPlot(result, view, chosen) {
  const { context, width, height } = surface(byId("plot"));
  const { model, hop } = result;
  const { size } = model.output;
  const sound = (samples) => outline(samples, 1, view.map((step) => step * hop));
  const line = (index) => outline(result.outputs.subarray(index, result.steps * size), size, view);
  const wave = sound(result.inputSound);
  const lines = model.gives_audio ? [sound(result.outputSound)] : chosen.map(line);
  const loudest = wave.reduce((most, [, value]) => Math.max(most, Math.abs(value)), 0.05);
  let [low, high] = [Infinity, -Infinity];
  for (const [, value] of lines.flat()) [low, high] = [Math.min(low, value), Math.max(high, value)];
  if (model.gives_audio || model.gives_tokens) [low, high] = [Math.min(low, -loudest), Math.max(high, loudest)];
  else if (low > high || (model.sample_rate && low >= 0 && high <= 1)) [low, high] = [0, 1]; // A probability
  else if (low === high) [low, high] = [low - 1, high + 1];

  const floor = height - MARGIN.bottom;
  const y = (value, from = low, to = high) => floor - ((floor - MARGIN.top) * (value - from)) / (to - from);
  const place = (points, ...limits) => points.map(([x, value]) => [x, y(value, ...limits)]);

  const perStep = model.sample_rate ? hop / model.sample_rate : 1;
  const xAt = (time) => xOf(Math.max(view[0], Math.min(time / perStep, view[1], result.steps)), view);
  context.fillStyle = `${colour("good")}33`;
  for (const { start, end } of result.found?.speech ?? []) {
    context.fillRect(xAt(start), MARGIN.top, xAt(end) - xAt(start), floor - MARGIN.top);
  }
  Object.assign(context, { fillStyle: colour("muted"), textAlign: "right", textBaseline: "middle" });
  for (const value of ticks(low, high, 5)) {
    stroke(context, [[MARGIN.left, y(value)], [width - MARGIN.right, y(value)]], "line", 1);
    context.fillText(brief(value), MARGIN.left - 8, y(value), MARGIN.left - 8);
  }
  for (const time of ticks(view[0] * perStep, view[1] * perStep, Math.max(5, width / 90))) {
    if (!model.sample_rate && !Number.isInteger(time)) continue;
    const x = xOf(time / perStep, view);
    context.textAlign = x > width - 24 ? "right" : "center";
    context.fillText(model.sample_rate ? `${time} s` : time || "step 0", x, height - 8);
  }
  stroke(context, model.gives_audio ? place(wave) : place(wave, -loudest, loudest), "wave", 1);
  const thickness = model.gives_audio || view[1] - view[0] > width ? 1 : 2;
  lines.forEach((points, index) => stroke(context, place(points), `series-${index % SERIES_COLOURS}`, thickness));
}

export const xOf = (step, [from, to], width = plotWidth()) => MARGIN.left + (width * (step - from)) / (to - from);

/** [x, value] points for every `stride`th value. Where several share a pixel, their least and greatest remain. */
function outline(values, stride, view) {
  const width = plotWidth();
  const end = Math.min(Math.round(view[1]), Math.ceil(values.length / stride));
  const bin = Math.ceil((view[1] - view[0]) / width);
  const points = [];
  for (let first = Math.round(view[0]); first < end; first += bin) {
    const last = Math.min(first + bin, end);
    let [low, high] = [Infinity, -Infinity];
    for (let at = first * stride; at < last * stride; at += stride) {
      if (values[at] < low) low = values[at];
      if (values[at] > high) high = values[at];
    }
    const x = xOf((first + last) / 2, view, width);
    points.push([x, low], [x, high]);
  }
  return points;
}

function drawHeat({ cells }, [from, to]) {
  const image = new ImageData(plotWidth(), cells[0].state.length);
  const columns = [];
  for (let at = 0; columns.length < image.width && at < cells.length; ) {
    if (cells[at].end > from + ((to - from) * (columns.length + 0.5)) / image.width) columns.push(cells[at].state);
    else at++;
  }
  // A few cells grow far beyond the rest, and would wash them out.
  const sampled = columns.filter((_, x) => x % Math.ceil(columns.length / HEAT_SCALE_COLUMNS) === 0);
  const sizes = Float32Array.from(sampled.flatMap((state) => [...state]), Math.abs).sort();
  const limit = Number((sizes[Math.floor(sizes.length * 0.95)] || sizes.at(-1) || 1).toPrecision(2));
  setText("heat-low", brief(-limit));
  setText("heat-high", brief(limit));
  const ramp = ["cold", "neutral", "warm"].map((name) => channels(colour(name)));
  columns.forEach((state, x) => state.forEach((value, row) => paint(image, x, row, ramp, (1 + value / limit) / 2)));
  drawImage("heat", image, ["cells", ""]);
}

function drawImage(id, image, [topLabel, bottomLabel]) {
  const { context, height } = surface(byId(id));
  const picture = new OffscreenCanvas(image.width, image.height);
  picture.getContext("2d").putImageData(image, 0, 0);
  context.imageSmoothingEnabled = image.height > height;
  context.drawImage(picture, MARGIN.left, 0, image.width, height);
  Object.assign(context, { fillStyle: colour("muted"), textAlign: "right" });
  context.fillText(topLabel, MARGIN.left - 8, 10, MARGIN.left - 8);
  context.fillText(bottomLabel, MARGIN.left - 8, height - 2);
}

/** Round numbers from `low` to `high`, with at most `count` gaps between them. */
function ticks(low, high, count) {
  const least = (high - low) / count;
  const gap = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(least))).find((each) => each >= least);
  const first = Math.ceil(low / gap);
  const length = Math.floor(high / gap) - first + 1;
  return Array.from({ length }, (_, index) => Number(((first + index) * gap).toPrecision(12)));
}

const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
