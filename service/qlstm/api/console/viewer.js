// Looking at a result, and listening to it: zoom, the readout, the choice of outputs and playback.

import { byId, element, onLookChange, setText, whole } from "./page.js";
import { audioContext } from "./sources.js";
import { MARGIN, SERIES_COLOURS, drawResult, plotWidth, xOf } from "./trace.js";

const LIVE_SECONDS = 10;
const LEAST_STEPS = 4;
const MOST_CHOSEN = 24;
const REST_FACTOR = 8; // Times as long as the drawing took
const LEAST_DRAG_PIXELS = 8;

let result = null;
let live = false; // Whether the microphone is still adding to the result
let zoomed = null; // The steps [from, to], or null for the usual view
let cursor = null; // The step of the readout, or null for the last in view
let picked = null; // The outputs that the user asked for
let dragFrom = null;
let playing = null;
let drawPending = false;
let restUntil = 0; // Drawing after every reply would slow a run down.

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const stepsASecond = () => result.model.sample_rate / result.hop;
const length = () => result.total ?? result.steps;
const givesNumbers = () => !result.model.gives_audio && !result.model.gives_tokens;
const chosen = () => (!givesNumbers() ? [] : (picked ?? result.leading(SERIES_COLOURS)));

function view() {
  if (zoomed || !live) return zoomed ?? [0, length()];
  const span = Math.ceil(LIVE_SECONDS * stepsASecond());
  return [Math.max(0, result.steps - span), Math.max(span, result.steps)];
}

/** Shows a result, to which a run may still be adding. Without one, it is hidden. */
export function showResult(shown, growing) {
  if (shown === result && growing && performance.now() < restUntil) return;
  if (shown !== result) {
    stopPlaying();
    zoomed = cursor = picked = null;
    byId("outputs").value = "";
    setText("outputs-error", "");
  }
  [result, live] = [shown, growing && !shown.total];
  byId("result").hidden = !result;
  if (!result) return;
  const { model } = result;
  byId("state").hidden = !result.hasCells;
  byId("spectrograms").hidden = byId("play-output").hidden = !model.gives_audio;
  byId("play-input").hidden = !model.sample_rate;
  byId("outputs-form").hidden = !givesNumbers() || model.output.size === 1;
  setText("found", findings(result.found ?? {}));
  byId("found").scrollTop = live ? byId("found").scrollHeight : 0;
  redraw();
}

function findings({ speech, text }) {
  if (!speech) return text === undefined ? "" : text.trim() || "No words heard.";
  const turn = ({ start, end }) => `from ${start.toFixed(1)}${end < Infinity ? ` to ${end.toFixed(1)}` : ""} s`;
  return speech.length ? `Speech ${speech.map(turn).join(", ")}` : "No speech heard.";
}

function redraw() {
  if (drawPending) return;
  drawPending = true;
  requestAnimationFrame(() => {
    drawPending = false;
    if (!result) return;
    const [from, to] = view();
    Object.assign(byId("position"), { max: length() - (to - from), value: from, disabled: to - from >= length() });
    const started = performance.now();
    drawResult(result, view(), chosen());
    restUntil = performance.now() + REST_FACTOR * (performance.now() - started);
    showReadout();
  });
}

function showReadout() {
  const { model } = result;
  const step = Math.floor(Math.min(cursor ?? view()[1] - 1, result.lastStep));
  const number = (value) => Number(value.toPrecision(4));
  const entry = (text, colourName) => {
    const item = element("li", { className: colourName ? "dot" : "" }, text);
    if (colourName) item.style.setProperty("--dot", `var(--${colourName})`);
    return item;
  };
  const level = (samples) => {
    const part = samples.subarray(step * result.hop, (step + 1) * result.hop);
    const power = part.reduce((sum, sample) => sum + sample ** 2, 0) / part.length;
    return power ? `${Math.round(10 * Math.log10(power))} dB` : part.length ? "silent" : "–";
  };
  const output = (index) => `${result.outputName(index)}: ${number(result.outputAt(step)[index])}`;
  const time = model.sample_rate ? ` · ${(step / stepsASecond()).toFixed(2)} s` : "";
  const entries = [entry(`Step ${whole(step)}${time}`)];
  if (model.sample_rate) entries.push(entry(`Input: ${level(result.inputSound)}`, "wave"));
  if (model.gives_audio) entries.push(entry(`Result: ${level(result.outputSound)}`, "series-0"));
  entries.push(...chosen().map((index, at) => entry(output(index), `series-${at % SERIES_COLOURS}`)));
  if (!byId("outputs-form").hidden) entries.push(entry(`Greatest is ${output(result.greatest(step))}`));
  byId("readout").replaceChildren(...entries);

  const [from, to] = view();
  const [left, right] = [cursor, dragFrom ?? cursor].sort((a, b) => a - b).map((each) => xOf(each, [from, to]));
  byId("cursor").hidden = cursor === null || cursor < from || cursor > to;
  Object.assign(byId("cursor").style, { left: `${left}px`, width: `${right - left}px` });
}

function zoomTo(centre, steps) {
  const span = Math.max(LEAST_STEPS, Math.round(steps));
  const from = clamp(Math.round(centre - span / 2), 0, length() - span);
  zoomed = span < length() ? [from, from + span] : null;
  redraw();
}

function zoomBy(factor) {
  const [from, to] = view();
  zoomTo(cursor !== null && cursor >= from && cursor <= to ? cursor : (from + to) / 2, (to - from) / factor);
}

function pointAt({ clientX }) {
  const [from, to] = view();
  const share = (clientX - byId("plot").getBoundingClientRect().left - MARGIN.left) / plotWidth();
  cursor = from + (to - from) * clamp(share, 0, 1);
  showReadout();
}

/** Numbers and ranges, such as `0,3,7-9`. Null leaves the choice to the result. */
function parseOutputs(text, size) {
  if (!text.trim()) return null;
  const ranges = text.split(",").map((part) => {
    const [, first, last = first] = part.match(/^\s*(\d+)\s*(?:-\s*(\d+)\s*)?$/) ?? [];
    if (!(+first <= +last && +last < size)) throw new Error(`Expected numbers from 0 to ${size - 1}, such as 0,3,7-9.`);
    return Array.from({ length: last - first + 1 }, (_, index) => +first + index);
  });
  const outputs = [...new Set(ranges.flat())];
  if (outputs.length > MOST_CHOSEN) throw new Error(`Expected at most ${MOST_CHOSEN} outputs.`);
  return outputs;
}

function stopPlaying() {
  playing?.context.close();
  playing?.button.setAttribute("aria-pressed", false);
  playing = null;
}

/** Plays what is in view. A change from one sound to the other goes on at the same place, to compare them. */
function play(button, samples) {
  const before = playing;
  const [from, to] = [before ? before.step() : view()[0], view()[1]];
  stopPlaying();
  const part = samples.subarray(Math.floor(from * result.hop), to * result.hop);
  if (before?.button === button || !part.length) return;
  const sampleRate = result.model.sample_rate;
  const context = audioContext(sampleRate);
  const buffer = new AudioBuffer({ length: part.length, sampleRate });
  buffer.copyToChannel(part, 0);
  const source = new AudioBufferSourceNode(context, { buffer });
  const mine = (playing = { button, context, step: () => from + context.currentTime * stepsASecond() });
  source.onended = () => playing === mine && stopPlaying();
  source.connect(context.destination);
  source.start();
  button.setAttribute("aria-pressed", true);
  requestAnimationFrame(function follow() {
    if (playing !== mine) return;
    cursor = mine.step();
    showReadout();
    requestAnimationFrame(follow);
  });
}

for (const [id, sound] of [["play-input", "inputSound"], ["play-output", "outputSound"]]) {
  byId(id).addEventListener("click", () => {
    try {
      play(byId(id), result[sound]);
    } catch (error) {
      setText("trial-error", `It cannot be played: ${error.message}.`);
    }
  });
}

byId("zoom-in").addEventListener("click", () => zoomBy(3));
byId("zoom-out").addEventListener("click", () => zoomBy(1 / 3));
byId("zoom-all").addEventListener("click", () => zoomTo(0, length()));
byId("position").addEventListener("input", ({ target }) => {
  const [from, to] = view();
  zoomTo(target.valueAsNumber + (to - from) / 2, to - from);
});

const pictures = byId("pictures");
pictures.addEventListener("pointermove", pointAt);
pictures.addEventListener("pointercancel", () => (dragFrom = null));
pictures.addEventListener("pointerdown", (event) => {
  pictures.setPointerCapture(event.pointerId);
  pointAt(event);
  dragFrom = cursor;
});
pictures.addEventListener("pointerup", () => {
  const start = dragFrom ?? cursor;
  dragFrom = null;
  if (Math.abs(xOf(cursor, view()) - xOf(start, view())) < LEAST_DRAG_PIXELS) return;
  zoomTo((start + cursor) / 2, Math.abs(cursor - start));
});
pictures.addEventListener("keydown", (event) => {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!move) return;
  event.preventDefault();
  const [from, to] = view();
  const step = clamp(Math.floor(clamp(cursor ?? to, from, to - 1)) + move, 0, result.lastStep);
  cursor = step + 0.5;
  if (zoomed && (step < from || step >= to)) zoomed = [from + move, to + move];
  redraw();
  showReadout();
});

byId("outputs").addEventListener("input", () => setText("outputs-error", ""));
byId("outputs-form").addEventListener("submit", (event) => {
  event.preventDefault();
  try {
    picked = parseOutputs(byId("outputs").value, result.model.output.size);
    setText("outputs-error", "");
    redraw();
  } catch (error) {
    setText("outputs-error", error.message);
  }
});

onLookChange(byId("plot"), redraw);
