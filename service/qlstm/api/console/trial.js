// Trying a model: runs a file or the microphone through a session or a call of its own.

import { cleanFile, openSession } from "./api.js";
import { canCall, openCall, roleOf } from "./audio.js";
import { byId, counted, element, setText, whole } from "./page.js";
import { wavFile } from "./recordings.js";
import { Result } from "./result.js";
import { fileSource, isTable, microphoneSource, takesSamples } from "./sources.js";
import { showResult } from "./viewer.js";

let model;
let served = [];
let run = null; // The one in progress: its `name`, `controller`, and `result` once its source is open
let result = null; // It stays until another run has output to put in its place.
let latestFile = null; // To run again with other columns or another channel

/** Makes `chosen`, which is one of `models` or undefined, the model to try. */
export function offerTrial(chosen, models) {
  const changed = chosen?.name !== model?.name;
  [model, served] = [chosen, models];
  if (changed) {
    latestFile = null;
    byId("pick").value = "";
    byId("pick-form").hidden = !model || Boolean(model.sample_rate);
    offerPick(true);
  }
  showControls();
  setText("trial-title", model ? `Try ${model.name}` : "No model to try");
  if (!model) return;
  const isAudio = takesSamples(model);
  const row = counted(model.input.size, model.vocabulary ? "token id" : "number");
  const sound = model.gives_audio ? "Then hear it before and after." : "The output is drawn over the waveform.";
  setText("choose", isAudio ? "Choose WAV" : "Choose CSV");
  setText("drop-title", isAudio ? "Drop a WAV file here, or use the microphone" : "Drop a CSV file here");
  setText("drop-hint", isAudio ? sound : `One row for each step, with ${row}.`);
  byId("file").accept = `.csv,.tsv,.txt${model.sample_rate ? ",.wav,audio/*" : ""}`;
}

export function clearTrial() {
  finish();
  result = latestFile = null;
  for (const id of ["trial-status", "trial-notes", "trial-error"]) setText(id, "");
  show();
}

function offerPick(columns) {
  const label = columns ? "Columns" : "Channel";
  if (byId("pick-label").textContent !== label) byId("pick").value = "";
  setText("pick-label", label);
  byId("pick").placeholder = columns ? "All, or names or numbers: temp,3,2" : "All, or one: 2";
}

/** The buttons that start and stop never move, so the second tap of a double tap meets a disabled one. */
function showControls() {
  byId("trial").hidden = !model && !result;
  const focused = document.activeElement;
  byId("stop").disabled = !run;
  byId("choose").disabled = byId("microphone").disabled = Boolean(run) || !model;
  byId("microphone").hidden = !model || !takesSamples(model);
  if (focused.disabled && byId("controls").contains(focused)) byId(run ? "stop" : "choose").focus();
  byId("drop-zone").hidden = Boolean(result);
  if (!result) return;

  const { name, version, gives_audio: givesAudio } = result.model;
  const growing = run?.result === result;
  const partial = result.partial && !growing;
  const now = served.find((each) => each.name === name);
  const gone = now ? `${name} has been replaced since this run.` : `${name} is no longer served.`;
  const missing = `Partial output: ${whole(result.steps)} of ${counted(result.total, "step")}.`;
  setText("result-title", `${result.name} through ${name}`);
  setText("result-note", [partial && missing, now?.version !== version && gone].filter(Boolean).join(" "));
  setText("save-csv", partial ? "Save partial CSV" : "Save CSV");
  setText("save-wav", partial ? "Save partial WAV" : "Save WAV");
  byId("save-csv").disabled = growing;
  byId("save-wav").disabled = growing || !result.outputSound.length;
  byId("save-wav").hidden = !givesAudio;
}

function show() {
  showControls();
  showResult(result, Boolean(result) && run?.result === result);
}

/** Streams the source that `open` gives, until it ends, fails or is stopped. */
async function start(name, open) {
  finish();
  const mine = (run = { name, controller: new AbortController() });
  const [{ signal }, tried] = [mine.controller, model];
  setText("trial-status", `${name}: starting`);
  setText("trial-error", "");
  show();
  try {
    const source = await open(tried, signal);
    const session = await (!source.total && canCall(tried) ? openCall : openSession)(tried, signal);
    mine.result = new Result(name, tried, source, session);
    setText("trial-status", `${name}: ${source.total ? "streaming" : "listening"}`);
    for await (const inputs of source.pieces) {
      const outputs = await session.advance(inputs);
      const cells = mine.result.hasCells ? await session.cells() : [];
      signal.throwIfAborted();
      mine.result.add(inputs, outputs, cells);
      result = mine.result;
      setText("trial-notes", (source.notes ?? []).map((note) => `Note: ${note}.`).join(" "));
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
  const ending = own?.total && !own.partial ? "done," : "stopped after";
  const earlier = result ? "The result below is the earlier one." : "";
  setText("trial-status", own?.steps ? `${name}: ${ending} ${counted(own.steps, "step")}` : earlier);
  setText("trial-error", failure ? `${name}: ${failure.message}` : "");
  show();
}

function startFile(file) {
  if (!file || !model || byId("workspace").hidden) return;
  latestFile = file;
  offerPick(isTable(file) || !model.sample_rate);
  byId("pick-form").hidden = false;
  start(file.name, (chosen, signal) => fileSource(chosen, file, byId("pick").value.trim(), signal));
}

function save({ name, partial }, suffix, blob) {
  const href = URL.createObjectURL(blob);
  const download = `${name.replace(/\.\w+$/, "")}-output${partial ? "-partial" : ""}.${suffix}`;
  element("a", { href, download }).click();
  URL.revokeObjectURL(href);
}

byId("save-csv").addEventListener("click", () => {
  const lines = Array.from({ length: result.steps }, (_, step) => `${result.outputAt(step).join(",")}\n`);
  save(result, "csv", new Blob(lines, { type: "text/csv" }));
});
byId("save-wav").addEventListener("click", async () => {
  const saved = result;
  const { model: ran, file, partial } = saved;
  // Only the server can keep the file's own rate and channels. Without it, the page saves what it plays.
  const isServed = served.some(({ name, version }) => name === ran.name && version === ran.version);
  const canClean = file && !partial && roleOf(ran) && isServed;
  const cleaned = canClean && (await cleanFile(ran, file).catch(({ message }) => {
    if (result === saved) setText("trial-notes", `Note: it was saved as the page plays it, because ${message}.`);
  }));
  save(saved, "wav", cleaned || wavFile(saved.allSound, ran.outputs.length, ran.sample_rate));
});
byId("microphone").addEventListener("click", () => start("Microphone", microphoneSource));
byId("choose").addEventListener("click", () => byId("file").click());
byId("stop").addEventListener("click", () => finish());
byId("pick-form").addEventListener("submit", (event) => {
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
