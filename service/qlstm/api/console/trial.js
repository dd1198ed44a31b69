// Trying the chosen model on the sample, a file or the microphone.

import { openSession } from "./api.js";
import { canCall, openCall, postRecording } from "./audio.js";
import { roleOf, takesSamples } from "./kinds.js";
import { byId, counted, element, setText, whole } from "./page.js";
import { wavFile } from "./recordings.js";
import { Result } from "./result.js";
import { fileSource, isTable, microphoneSource, sampleSource } from "./sources.js";
import { showResult } from "./viewer.js";

let model;
let served = [];
let run = null; // The one in progress: its `name`, `controller`, and `result` once its source is open
let latestTable = null; // To run again with other columns
const results = new Map(); // By model. Each stays until another run has output to put in its place.

const result = () => results.get(model?.name);
const servedNow = () => served.find((each) => each.name === model?.name);
const isRecording = () => run?.open === microphoneSource;
const showStrength = () => setText("strength-value", `${byId("strength").value}%`);

export const modelOfResult = () => result()?.model;

/** Makes `chosen` the model to try. It is one of `models`, or else undefined or a removed model with a result. */
export function offerTrial(chosen, models) {
  const changed = chosen?.name !== model?.name;
  if (changed) leave();
  [model, served] = [chosen, models];
  if (!changed) return showControls();
  byId("strength").value = result()?.strength ?? 100;
  show();
}

export function clearTrial() {
  results.clear();
  leave();
  show();
}

function leave() {
  finish();
  latestTable = null;
  byId("columns").value = "";
  for (const id of ["trial-status", "trial-error"]) setText(id, "");
}

/** The buttons that start and stop never move, so the second tap of a double tap meets a disabled one. */
function showControls() {
  byId("trial").hidden = !model;
  if (!model) return;
  const [focused, shown, isAudio] = [document.activeElement, result(), takesSamples(model)];
  const row = counted(model.input.size, model.vocabulary ? "token id" : "number");
  setText("trial-title", `Try ${model.name}`);
  setText("sample-hint", isAudio ? "a few seconds of noisy speech" : "made-up input of the right shape");
  setText("file-hint", isAudio ? "recording" : `CSV file, with ${row} in each row,`);
  byId("file").accept = `.csv,.tsv,.txt${model.sample_rate ? ",.wav,audio/*" : ""}`;
  byId("stop").disabled = !run;
  for (const id of ["sample", "choose", "microphone"]) byId(id).disabled = Boolean(run) || !servedNow();
  if (focused.disabled && byId("controls").contains(focused)) byId(run ? "stop" : "choose").focus();
  byId("microphone").hidden = !isAudio;
  byId("columns-form").hidden = !latestTable;
  byId("strength-field").hidden = roleOf(model) !== "filter";
  byId("strength").disabled = !run && !servedNow();
  showStrength();
  byId("drop-zone").hidden = Boolean(shown);
  if (!shown) return;

  const growing = run?.result === shown;
  const partial = shown.partial && !growing;
  const gone = `${model.name} ${servedNow() ? "has been replaced since this run" : "is no longer served"}.`;
  const notes = [
    partial && `Partial output: ${whole(shown.steps)} of ${counted(shown.total, "step")}.`,
    servedNow()?.version !== shown.model.version && gone,
    shown.clipped && `${counted(shown.clipped, "value")} clipped to the model's range, so the output may be far off.`,
    ...(shown.notes ?? []).map((note) => `Note: ${note}.`),
  ];
  setText("result-title", `${shown.name} through ${model.name}`);
  setText("result-note", notes.filter(Boolean).join(" "));
  setText("save-csv", partial ? "Save partial CSV" : "Save CSV");
  setText("save-wav", partial ? "Save partial WAV" : "Save WAV");
  byId("save-csv").disabled = growing;
  byId("save-wav").disabled = growing || !shown.outputSound.length;
  byId("save-csv").hidden = Boolean(shown.found) && !shown.found.speech;
  byId("save-wav").hidden = !shown.model.gives_audio;
}

function show() {
  showControls();
  showResult(result(), Boolean(result()) && run?.result === result());
}

function openRunner(tried, { total, file }, signal) {
  if (file && roleOf(tried)) return postRecording(tried, file, signal);
  return (!total && canCall(tried) ? openCall : openSession)(tried, signal);
}

/** Streams the source that `open` gives, until it ends, fails or is stopped. */
async function start(name, open, table = null) {
  if (!servedNow() || byId("workspace").hidden) return;
  if (isRecording()) return setText("trial-error", "Stop the microphone first, or its recording would be lost.");
  run?.controller.abort();
  latestTable = table;
  const mine = (run = { name, open, controller: new AbortController() });
  const [{ signal }, tried] = [mine.controller, model];
  setText("trial-status", `${name}: running`);
  setText("trial-error", "");
  show();
  try {
    const source = await open(tried, signal);
    const runner = await openRunner(tried, source, signal);
    signal.throwIfAborted();
    mine.result = new Result(name, tried, source, runner);
    if (!source.total) setText("trial-status", `${name}: listening`);
    for await (const inputs of source.pieces) {
      const outputs = await runner.advance(inputs);
      const cells = runner.hasCells ? await runner.cells() : [];
      signal.throwIfAborted();
      mine.result.add(inputs, outputs, cells, runner.clipped);
      mine.result.strength = byId("strength").value;
      results.set(tried.name, mine.result);
      show();
    }
    if (run === mine) finish();
  } catch (error) {
    if (run === mine) finish(error);
  }
}

/** Ends the run at once. It waits for nothing, since the server may not be answering. */
function finish(failure) {
  if (!run) return;
  const { name, controller, result: own } = run;
  run = null;
  controller.abort();
  if (result()) byId("strength").value = result().strength; // The run may have given nothing at the new strength.
  const ending = own?.total && !own.partial ? "done," : "stopped after";
  const earlier = result() ? "The result below is the earlier one." : "";
  setText("trial-status", own?.steps ? `${name}: ${ending} ${counted(own.steps, "step")}` : earlier);
  setText("trial-error", failure ? `${name}: ${failure.message}` : "");
  show();
}

export function trySample() {
  start("Sample", sampleSource);
  if (matchMedia("(max-width: 900px)").matches) byId("trial").scrollIntoView(); // There it is below the list.
}

function startFile(file) {
  const open = (chosen, signal) => fileSource(chosen, file, byId("columns").value.trim(), signal);
  if (file) start(file.name, open, isTable(file) ? file : null);
}

/** Sends the result's recording through /v1/audio again. */
function runAgain({ name, file, inputSound }) {
  const recording = file ?? new File([wavFile(inputSound, 1, model.sample_rate)], name);
  start(name, (chosen) => fileSource(chosen, recording));
}

function save(suffix, blob) {
  const { name, partial } = result();
  const href = URL.createObjectURL(blob);
  const download = `${name.replace(/\.\w+$/, "")}-output${partial ? "-partial" : ""}.${suffix}`;
  element("a", { href, download }).click();
  URL.revokeObjectURL(href);
}

byId("save-csv").addEventListener("click", () => {
  const lines = Array.from({ length: result().steps }, (_, step) => `${result().outputAt(step).join(",")}\n`);
  save("csv", new Blob(lines, { type: "text/csv" }));
});
byId("save-wav").addEventListener("click", () => {
  const { wav, model: ran } = result();
  save("wav", wav ?? wavFile(result().allSound, ran.outputs.length, ran.sample_rate));
});
byId("sample").addEventListener("click", trySample);
byId("microphone").addEventListener("click", () => start("Microphone", microphoneSource));
byId("choose").addEventListener("click", () => byId("file").click());
byId("stop").addEventListener("click", () => {
  const heard = isRecording() && roleOf(model) && run.result;
  finish();
  // A session finds no turns or text, and a recogniser has yet to give its last words.
  if (heard?.steps && (!heard.found || model.gives_tokens)) runAgain(heard);
});
byId("strength").addEventListener("input", showStrength);
byId("strength").addEventListener("change", () => {
  if (run && !isRecording() && !latestTable) start(run.name, run.open);
  else if (!run && result()?.found) runAgain(result());
});
byId("columns-form").addEventListener("submit", (event) => {
  event.preventDefault();
  startFile(latestTable);
});
byId("file").addEventListener("change", ({ target }) => {
  startFile(target.files[0]);
  target.value = ""; // So that the same file can be chosen again
});
addEventListener("pagehide", () => finish());

// The whole page takes a drop, since a near miss would make the browser leave for the file.
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("trial").classList.toggle("dragging", type === "dragover");
    if (type === "drop") startFile(event.dataTransfer.files[0]);
  });
}
