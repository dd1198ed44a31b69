// The list of models, of which one is chosen, and the files in the folder that are not served.

import { byId, counted, element, whole } from "./page.js";

const MOST_LAYERS_OPEN = 12;

let shown = null;
let chosenName = null;
let choose;

/** Shows a reply of GET /v1/models, and tells `onChoose` the chosen model, or undefined if there is none. */
export function showModels(listing, onChoose) {
  const { models } = listing;
  choose = (model) => {
    chosenName = model?.name;
    onChoose(model);
  };
  const chosen = models.find((model) => model.name === chosenName) ?? models[0];
  choose(chosen);
  const text = JSON.stringify(listing);
  if (text === shown) return; // Rebuilding would lose the focus.
  shown = text;
  byId("models").replaceChildren(...models.map((model) => card(model, model === chosen)));
  byId("no-models").hidden = models.length > 0;
  byId("notices").replaceChildren(...notices(listing));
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

function card(model, checked) {
  const { layers, inputs, outputs } = model;
  const signal = ({ dtype, size }) => `${dtype}[${size}]`;
  const notes = [`${signal(model.input)} → ${signal(model.output)}`];
  if (model.sample_rate) notes.push(`${model.sample_rate / 1000} kHz audio${model.gives_audio ? " in and out" : ""}`);
  if (model.vocabulary) notes.push(counted(model.vocabulary, "token"));
  const label = element(
    "label",
    {},
    element("input", { type: "radio", name: "model", checked, onchange: () => choose(model) }),
    element("strong", {}, model.name),
    element("span", {}, notes.join(" · ")),
    element("span", { className: "muted" }, "Version ", element("code", {}, model.version)),
  );
  // On a phone, or with many layers, it would push the rest out of sight.
  const open = checked && layers.length <= MOST_LAYERS_OPEN && matchMedia("(min-width: 901px)").matches;
  const ports = `${counted(inputs.length, "input")} · ${counted(outputs.length, "output")}`;
  const size = `${counted(layers.length, "layer")} · ${counted(model.state_bytes, "byte")} of state`;
  return element(
    "div",
    { className: "model" },
    label,
    fold("ports", ports, false, portTable(model)),
    fold("layers", size, open, ...(layers.length > MOST_LAYERS_OPEN ? [kindCounts(layers)] : []), layerTable(layers)),
  );
}

function fold(className, summary, open, ...content) {
  return element("details", { className, open }, element("summary", {}, summary), ...content);
}

function table(names, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const all = element("table", {}, row("th", names), ...rows.map((cells) => row("td", cells)));
  return element("div", { className: "scroller", tabIndex: 0 }, all);
}

function portTable({ inputs, outputs }) {
  const row = (way) => ({ name, shape, vocabulary }) =>
    [way, name, shape.join(" × ") + (vocabulary ? ` of ${counted(vocabulary, "token")}` : "")];
  return table(["Port", "Name", "Shape of a step"], [...inputs.map(row("in")), ...outputs.map(row("out"))]);
}

function kindCounts(layers) {
  const kinds = [...Map.groupBy(layers, (layer) => layer.kind)].sort(([, a], [, b]) => b.length - a.length);
  return element("p", {}, kinds.map(([kind, all]) => `${all.length}\u00a0${kind}`).join(", "));
}

function layerTable(layers) {
  const rows = layers.map(({ kind, params, precision, reads, input, output, parameters }, index) => [
    String(index),
    params.function ? `${kind} ${params.function}` : kind,
    precision,
    reads.map((source) => (source < 0 ? "in" : source)).join(", ") || "–",
    `${input.size}\u00a0→\u00a0${output.size}`,
    parameters ? whole(parameters) : "–",
  ]);
  return table(["#", "Layer", "Type", "Reads", "Size", "Weights"], rows);
}
