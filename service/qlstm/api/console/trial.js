// Trying a model: runs a file or the microphone through a session of its own.

import { withSession } from "./api.js";
import { byId, counted, element, onLookChange, setText } from "./page.js";
import { fileSource, isTable, microphoneSource, takesSamples } from "./sources.js";
import { Trace } from "./trace.js";

let model;
let current = null; // The latest run: its `controller`, `name`, `trace` and `outputs`
let latestFile = null; // To run again with other columns
let drawPending = false;

/** Makes `chosen` the model to try. Undefined hides the panel. */
export function offerTrial(chosen) {
  if (chosen?.name === model?.name && chosen?.version === model?.version) return;
  model = chosen;
  latestFile = null;
  byId("columns").value = "";
  clear();
  byId("trial").hidden = !model;
  if (!model) return;
  const { vocabulary, input } = model;
  const isAudio = takesSamples(model);
  const row = counted(input.size, vocabulary ? "token id" : "number");
  setText("trial-title", `Try ${model.name}`);
  setText("choose", isAudio ? "Choose WAV" : "Choose CSV");
  setText("drop-title", isAudio ? "Drop a WAV file here, or use the microphone" : "Drop a CSV file here");
  const hint = isAudio ? "The output is drawn over the waveform as it streams." : `One row for each step, with ${row}.`;
  setText("drop-hint", hint);
  byId("columns-form").hidden = isAudio;
  byId("file").accept = isAudio ? ".wav,audio/*,.csv,.tsv" : ".csv,.tsv,.txt";
}

function clear() {
  current?.controller.abort();
  current = null;
  setText("trial-status", "");
  setText("trial-notes", "");
  setText("trial-error", "");
  showControls();
}

function showControls() {
  const running = Boolean(current) && !current.controller.signal.aborted;
  const hadFocus = byId("trial").contains(document.activeElement);
  byId("stop").hidden = !running;
  byId("choose").hidden = running;
  byId("microphone").hidden = running || !model || !takesSamples(model);
  byId("download").hidden = running || !current?.outputs.length;
  showResult();
  if (hadFocus) byId(running ? "stop" : "choose").focus();
}

function showResult() {
  byId("result").hidden = !current?.trace?.steps;
  byId("drop-zone").hidden = !byId("result").hidden;
  if (drawPending) return;
  drawPending = true;
  requestAnimationFrame(() => {
    drawPending = false;
    current?.trace?.draw();
  });
}

/** Streams the source that `open` gives, until it ends, fails or is stopped. */
async function start(name, open) {
  clear();
  const run = (current = { name, controller: new AbortController(), trace: null, outputs: [] });
  const { signal } = run.controller;
  showControls();
  setText("trial-status", `${name}: starting`);
  let failure = null;
  try {
    const source = await open(model, signal);
    signal.throwIfAborted();
    setText("trial-notes", (source.notes ?? []).map((note) => `Note: ${note}.`).join(" "));
    run.trace = new Trace(model, source.span);
    setText("trial-status", `${name}: ${source.endless ? "listening" : "streaming"}`);
    await withSession(model, (session) => stream(run, source, session));
  } catch (error) {
    if (!signal.aborted) failure = error;
  }
  const ending = signal.aborted || failure ? "stopped after" : "done,";
  run.controller.abort();
  if (run !== current) return;
  setText("trial-status", run.trace?.steps ? `${name}: ${ending} ${counted(run.trace.steps, "step")}` : "");
  setText("trial-error", failure ? `${name}: ${failure.message}` : "");
  showControls();
}

async function stream(run, source, session) {
  for await (const inputs of source.pieces) {
    if (run.controller.signal.aborted) return;
    const outputs = await session.advance(inputs);
    run.trace.add(inputs, outputs, await session.cells());
    if (!source.endless) run.outputs.push(outputs);
    showResult();
  }
}

function startFile(file) {
  if (!file || !model) return;
  latestFile = file;
  if (isTable(file)) byId("columns-form").hidden = false;
  start(file.name, (chosen) => fileSource(chosen, file, byId("columns").value.trim()));
}

function saveOutput() {
  const lines = current.outputs.flat().map((output) => `${output.join(",")}\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: "text/csv" }));
  element("a", { href, download: `${current.name.replace(/\.\w+$/, "")}-output.csv` }).click();
  URL.revokeObjectURL(href);
}

byId("microphone").addEventListener("click", () => start("Microphone", microphoneSource));
byId("choose").addEventListener("click", () => byId("file").click());
byId("stop").addEventListener("click", () => (current.trace ? current.controller.abort() : clear()));
byId("download").addEventListener("click", saveOutput);
byId("columns-form").addEventListener("submit", (event) => {
  event.preventDefault();
  startFile(latestFile);
});
byId("file").addEventListener("change", ({ target }) => {
  startFile(target.files[0]);
  target.value = ""; // So that the same file can be chosen again
});

// The whole page takes a drop, since a near miss would make the browser leave for the file.
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("trial").classList.toggle("dragging", type === "dragover");
    if (type === "drop") startFile(event.dataTransfer.files[0]);
  });
}

onLookChange(byId("plot"), showResult);
