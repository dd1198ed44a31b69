// The list of models, the details of the chosen one, and the files in the folder that are not served.

import { showCalls } from "./calls.js";
import { ROLES, describe, roleOf } from "./kinds.js";
import { byId, counted, element, setText, whole } from "./page.js";
import { modelOfResult, offerTrial, trySample } from "./trial.js";

let shown = null;
let served = [];
let chosen;

/** Shows a reply of GET /v1/models. The models that are easiest to judge come first. */
export function showModels(listing) {
  const text = JSON.stringify(listing);
  const rank = (model) => [...ROLES, null].indexOf(roleOf(model));
  served = listing.models.toSorted((a, b) => rank(a) - rank(b));
  const next = served.find((model) => model.name === chosen?.name) ?? modelOfResult() ?? served[0];
  const isSame = text === shown && next?.name === chosen?.name;
  choose(next);
  if (isSame) return;
  shown = text;
  const focused = document.activeElement.id;
  byId("models").replaceChildren(...served.map(entry));
  if (focused) byId(focused)?.focus({ preventScroll: true });
  byId("no-models").hidden = served.length > 0;
  byId("notices").replaceChildren(...notices(listing));
}

function choose(model) {
  if (model?.name !== chosen?.name || model?.version !== chosen?.version) showDetails(model);
  chosen = model;
  offerTrial(model, served);
  showCalls(model);
}

function notices({ models, broken, building, stray }) {
  const notice = (className, text) => element("p", { className }, text);
  const old = (name) => (models.some((model) => model.name === name) ? " Its earlier version still serves." : "");
  return [
    ...broken.map(({ name, error }) => notice("error", `${name} did not load.${old(name)} ${error}`)),
    ...building.map((name) => notice("note", `${name} is building its kernels.${old(name)}`)),
    ...stray.map(({ name, error }) => notice("note", `${name} is not served: ${error}`)),
  ];
}

function entry(model) {
  const [id, checked] = [encodeURIComponent(model.name), model.name === chosen.name];
  const onchange = () => choose(model);
  const radio = element("input", { id: `pick-${id}`, type: "radio", name: "model", checked, onchange });
  const label = element("label", {}, radio, element("strong", {}, model.name), element("span", {}, describe(model)));
  function onclick() {
    radio.click();
    trySample();
  }
  const ariaLabel = `Try sample with ${model.name}`;
  const button = element("button", { id: `try-${id}`, onclick, ariaLabel }, "Try sample");
  return element("div", { className: "model" }, label, button);
}

function showDetails(model) {
  byId("details").hidden = !model;
  if (!model) return;
  const { name, version, layers, inputs, outputs, input, output } = model;
  const signal = ({ dtype, size }) => `${dtype}[${size}]`;
  setText("details-title", `Inside ${name}`);
  setText("version", `${signal(input)} → ${signal(output)}\nVersion ${version}`);
  const portRow = (way) => (port) =>
    [way, port.name, port.shape.join(" × ") + (port.vocabulary ? ` of ${counted(port.vocabulary, "token")}` : "")];
  const portRows = [...inputs.map(portRow("in")), ...outputs.map(portRow("out"))];
  const layerRows = layers.map(({ kind, params, precision, reads, input, output, parameters }, index) => [
    String(index),
    params.function ? `${kind} ${params.function}` : kind,
    precision,
    reads.map((source) => (source < 0 ? "in" : source)).join(", ") || "–",
    `${input.size}\u00a0→\u00a0${output.size}`,
    parameters ? whole(parameters) : "–",
  ]);
  fill("ports", `${counted(inputs.length, "input")} · ${counted(outputs.length, "output")}`, portRows);
  fill("layers", `${counted(layers.length, "layer")} · ${counted(model.state_bytes, "byte")} of state`, layerRows);
}

function fill(id, summary, rows) {
  const row = (cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
  byId(id).querySelector("summary").textContent = summary;
  byId(id).querySelector("tbody").replaceChildren(...rows.map(row));
}
