// A run's picture: its output over its waveform, and below that its cell state, on one time axis.

import { brief, byId, colour, element, setText, stroke, surface } from "./page.js";

const MAX_LINES = 6;
const BINS = 2000; // Across the plot. Each keeps only its least and greatest value.
const MAX_HEAT_ROWS = 512;
const MARGIN = { left: 44, right: 4, top: 8, bottom: 24 };

export class Trace {
  steps = 0;
  #pieces = [];

  /** Shows the last `span` steps. */
  constructor(model, span) {
    this.model = model;
    this.span = span;
    // An audio model that answers each sample with one, such as a denoiser, gives a waveform too.
    this.givesAudio = Boolean(model.sample_rate) && model.output.size === model.input.size && model.input.size > 1;
    this.lineCount = this.givesAudio ? 1 : Math.min(model.output.size, MAX_LINES);
    byId("legend").replaceChildren(...this.#legend());
    byId("state").hidden = Boolean(model.window) || !model.layers.some((layer) => layer.kind === "lstm");
  }

  /** Adds some steps, their outputs, and the cell state after the last of them. */
  add(inputs, outputs, cells) {
    const [start, length] = [this.steps, inputs.length];
    const reduce = (values) => extremes(values, start, length, Math.ceil((BINS * length) / this.span));
    const series = (index) => (this.givesAudio ? outputs.flat() : outputs.map((output) => output[index]));
    this.steps += length;
    this.#pieces = this.#pieces.filter((piece) => piece.end > this.steps - this.span);
    this.#pieces.push({
      start,
      end: this.steps,
      wave: this.model.sample_rate ? reduce(inputs.flat()) : [],
      lines: Array.from({ length: this.lineCount }, (_, index) => reduce(series(index))),
      cells: cells.filter((_, index) => index % Math.ceil(cells.length / MAX_HEAT_ROWS) === 0),
    });
  }

  draw() {
    if (!this.#pieces.length) return;
    this.#drawPlot();
    if (!byId("state").hidden) this.#drawHeat();
  }

  #legend() {
    const entry = (text, colourName) => {
      const item = element("li", {}, text);
      item.style.setProperty("--dot", `var(--${colourName})`);
      return item;
    };
    const { sample_rate: isAudio, output: { size } } = this.model;
    const name = (index) => (this.lineCount === 1 ? "Output" : `Output ${index}`);
    const entries = Array.from({ length: this.lineCount }, (_, index) => entry(name(index), `series-${index}`));
    if (isAudio) entries.unshift(entry("Input", "wave"));
    if (!this.givesAudio && size > MAX_LINES) entries.push(entry(`${size - MAX_LINES} more not drawn`, "card"));
    return entries;
  }

  get #firstStep() {
    return Math.max(0, this.steps - this.span);
  }

  #x(step, width) {
    return MARGIN.left + ((width - MARGIN.left - MARGIN.right) * Math.max(0, step - this.#firstStep)) / this.span;
  }

  #drawPlot() {
    const { context, width, height } = surface(byId("plot"));
    const wave = this.#pieces.flatMap((piece) => piece.wave);
    const lines = this.#pieces[0].lines.map((_, index) => this.#pieces.flatMap((piece) => piece.lines[index]));
    const loudest = wave.reduce((most, [, value]) => Math.max(most, Math.abs(value)), 0.05);
    let [low, high] = range(lines.flat().map(([, value]) => value));
    if (this.givesAudio) [low, high] = [Math.min(low, -loudest), Math.max(high, loudest)];
    else if (this.model.sample_rate && low >= 0 && high <= 1) [low, high] = [0, 1]; // A probability
    else if (low === high) [low, high] = [low - 1, high + 1];

    const floor = height - MARGIN.bottom;
    const y = (value, from = low, to = high) => floor - ((floor - MARGIN.top) * (value - from)) / (to - from);
    const place = (points, ...limits) => points.map(([step, value]) => [this.#x(step, width), y(value, ...limits)]);

    Object.assign(context, { fillStyle: colour("muted"), textAlign: "right", textBaseline: "middle" });
    for (const value of ticks(low, high, 5)) {
      stroke(context, [[MARGIN.left, y(value)], [width - MARGIN.right, y(value)]], "line", 1);
      context.fillText(brief(value), MARGIN.left - 8, y(value), MARGIN.left - 8);
    }
    this.#drawTimes(context, width, height);
    stroke(context, this.givesAudio ? place(wave) : place(wave, -loudest, loudest), "wave", 1);
    lines.forEach((line, index) => stroke(context, place(line), `series-${index}`, this.givesAudio ? 1 : 2));
  }

  #drawTimes(context, width, height) {
    const { sample_rate: sampleRate, input } = this.model;
    const perStep = sampleRate ? input.size / sampleRate : 1;
    for (const time of ticks(this.#firstStep * perStep, (this.#firstStep + this.span) * perStep, width / 90)) {
      if (!sampleRate && !Number.isInteger(time)) continue;
      const x = this.#x(time / perStep, width);
      context.textAlign = x > width - 24 ? "right" : "center";
      context.fillText(sampleRate ? `${time} s` : time || "step 0", x, height - 8);
    }
  }

  #drawHeat() {
    const { context, width, height } = surface(byId("heat"));
    const rows = this.#pieces[0].cells.length;
    // A few cells grow far beyond the rest, and would wash them out.
    const sizes = Float32Array.from(this.#pieces.flatMap((piece) => piece.cells), Math.abs).sort();
    const limit = Number((sizes[Math.floor(sizes.length * 0.95)] || sizes.at(-1) || 1).toPrecision(2));
    setText("heat-low", brief(-limit));
    setText("heat-high", brief(limit));

    const [cold, neutral, warm] = ["cold", "neutral", "warm"].map((name) => channels(colour(name)));
    const image = new ImageData(this.#pieces.length, rows);
    image.data.fill(255);
    this.#pieces.forEach(({ cells }, column) =>
      cells.forEach((value, row) => {
        const [end, share] = [value < 0 ? cold : warm, Math.min(1, Math.abs(value) / limit)];
        const pixel = 4 * (row * image.width + column);
        for (let at = 0; at < 3; at++) image.data[pixel + at] = neutral[at] + (end[at] - neutral[at]) * share;
      }),
    );
    const strip = new OffscreenCanvas(image.width, rows);
    strip.getContext("2d").putImageData(image, 0, 0);
    context.imageSmoothingEnabled = false;
    this.#pieces.forEach(({ start, end }, column) => {
      const [left, right] = [start, end].map((step) => Math.round(this.#x(step, width)));
      context.drawImage(strip, column, 0, 1, rows, left, 0, right - left, height);
    });
    Object.assign(context, { fillStyle: colour("muted"), textAlign: "right", textBaseline: "middle" });
    context.fillText("cells", MARGIN.left - 8, height / 2);
  }
}

/** [step, value] points that outline `values`, which are spread over `length` steps from `start`. */
function extremes(values, start, length, bins) {
  const size = Math.ceil(values.length / bins);
  const points = [];
  for (let first = 0; first < values.length; first += size) {
    const bin = values.slice(first, first + size);
    const step = start + (length * (first + bin.length / 2)) / values.length;
    points.push(...range(bin).map((value) => [step, value]));
  }
  return points;
}

function range(values) {
  return [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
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
