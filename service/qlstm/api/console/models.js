// The list of models, of which one is chosen.

import { byId, counted, element, whole } from "./page.js";

const MOST_LAYERS_SHOWN = 24;

let shown = null;
let chosenName = null;

/** Shows a reply of GET /v1/models, and tells `onChoose` the chosen model, or undefined if there is none. */
export function showModels({ models, broken }, onChoose) {
  const listing = JSON.stringify([models, broken]);
  if (listing === shown) return; // Rebuilding would lose the focus.
  shown = listing;

  const choose = (model) => {
    chosenName = model?.name;
    onChoose(model);
  };
  const chosen = models.find((model) => model.name === chosenName) ?? models[0];
  byId("models").replaceChildren(...models.map((model) => card(model, model === chosen, choose)));
  byId("no-models").hidden = models.length > 0;
  byId("broken").replaceChildren(
    ...broken.map(({ name, error }) => element("p", { className: "error" }, `${name} did not load. ${error}`)),
  );
  choose(chosen);
}

function card(model, checked, choose) {
  const signal = ({ dtype, size }) => `${dtype}[${size}]`;
  const notes = [`${signal(model.input)} → ${signal(model.output)}`];
  if (model.sample_rate) notes.push(`${model.sample_rate / 1000} kHz audio`);
  if (model.vocabulary) notes.push(counted(model.vocabulary, "token"));
  const label = element(
    "label",
    {},
    element("input", { type: "radio", name: "model", checked, onchange: () => choose(model) }),
    element("strong", {}, model.name),
    element("span", {}, notes.join(" · ")),
    element("span", { className: "muted" }, "Version ", element("code", {}, model.version)),
  );
  const summary = `${counted(model.layers.length, "layer")} · ${counted(model.state_bytes, "byte")} of state`;
  // On a phone, or with many layers, it would push the rest out of sight.
  const open = checked && model.layers.length <= MOST_LAYERS_SHOWN && matchMedia("(min-width: 901px)").matches;
  const details = element("details", { open }, element("summary", {}, summary), layerTable(model.layers));
  return element("div", { className: "model" }, label, details);
}

function layerTable(layers) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const rows = layers.map(({ kind, precision, input, output, parameters }) =>
    row("td", [kind, precision, `${input.size} → ${output.size}`, parameters ? whole(parameters) : "–"]),
  );
  return element("table", {}, row("th", ["Layer", "Type", "Size", "Parameters"]), ...rows);
}
