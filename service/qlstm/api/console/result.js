// What a run has given so far: its input, its output and its cell state.

import { sizeOf } from "./page.js";

const MAX_HEAT_ROWS = 512;

/** A run of float32 values that grows. */
class Values {
  #store = new Float32Array(0);
  all = this.#store;

  add(rows, length = rows[0].length) {
    const [before, after] = [this.all.length, this.all.length + rows.length * length];
    if (after > this.#store.length) {
      this.#store = new Float32Array(2 * after);
      this.#store.set(this.all);
    }
    rows.forEach((row, index) => this.#store.set(row.slice(0, length), before + index * length));
    this.all = this.#store.subarray(0, after);
  }
}

export class Result {
  cells = []; // For each request: the `end` of its steps, and the `state` there
  #ran = 0; // Steps, with those past a file's end that push out the lag
  #input = new Values();
  #output = new Values();
  #sound = new Values();
  #wins = new Map(); // For each output, the steps at which it was the greatest

  /** A live source has no `total`. The last argument is the session, call or request that runs the model. */
  constructor(name, model, { total, length, file, notes }, { lag, hasCells, found, wav }) {
    Object.assign(this, { name, model, total, length, file, notes, lag, hasCells, found, wav });
    this.hop = sizeOf(model.inputs[0]);
  }

  add(inputs, outputs, cells, clipped) {
    this.clipped = clipped;
    this.#ran += inputs.length;
    this.#output.add(outputs);
    if (this.model.sample_rate) this.#input.add(inputs, this.hop);
    if (this.model.gives_audio) this.#sound.add(outputs, this.hop);
    for (let step = this.#ran - inputs.length; step < this.#ran && !this.model.gives_audio; step++) {
      const winner = this.greatest(step);
      this.#wins.set(winner, (this.#wins.get(winner) ?? 0) + 1);
    }
    const every = Math.ceil(cells.length / MAX_HEAT_ROWS);
    this.cells.push({ end: this.#ran, state: Float32Array.from(cells.filter((_, index) => index % every === 0)) });
  }

  get steps() {
    return Math.min(this.#ran, this.total ?? Infinity);
  }

  /** The last step that has both its input and its output. Audio comes out later than it goes in. */
  get lastStep() {
    return Math.max(0, (this.model.gives_audio ? Math.floor(this.outputSound.length / this.hop) : this.steps) - 1);
  }

  get partial() {
    return this.#ran < this.total + (this.model.gives_audio ? Math.ceil(this.lag / this.hop) : 0);
  }

  /** Every output of every step that ran, one step after another. */
  get outputs() {
    return this.#output.all;
  }

  /** The samples of the first input. */
  get inputSound() {
    return this.#input.all.subarray(0, this.steps * this.hop);
  }

  /** The samples of the first output, lined up with `inputSound`. */
  get outputSound() {
    return this.#sound.all.subarray(this.lag, this.lag + this.steps * this.hop);
  }

  /** The samples of all outputs, interleaved and without the lag. */
  get allSound() {
    const { hop, lag, outputs } = this;
    const count = this.model.outputs.length;
    return new Float32Array(count * Math.min(this.outputSound.length, this.length ?? Infinity)).map((_, index) => {
      const at = lag + Math.floor(index / count);
      return outputs[(at - (at % hop)) * count + (index % count) * hop + (at % hop)];
    });
  }

  outputAt(step) {
    const { size } = this.model.output;
    return this.outputs.subarray(step * size, (step + 1) * size);
  }

  greatest(step) {
    return this.outputAt(step).reduce((best, value, index, row) => (value > row[best] ? index : best), 0);
  }

  /** At most `count` outputs. A classifier's answers come first: the last one, and then the most frequent. */
  leading(count) {
    const frequent = [...this.#wins].sort(([, a], [, b]) => b - a).map(([index]) => index);
    const first = Array(Math.min(count, this.model.output.size)).keys();
    return [...new Set([this.greatest(this.steps - 1), ...frequent, ...first])].slice(0, count).sort((a, b) => a - b);
  }

  outputName(index) {
    const { outputs } = this.model;
    let within = index;
    for (const port of outputs) {
      if (within < sizeOf(port)) return sizeOf(port) > 1 ? `${port.name}[${within}]` : port.name;
      within -= sizeOf(port);
    }
  }
}
