// Asks for a key if the server needs one, and shows the API with examples for one of its models.

import { forgetKey, key as keptKey, setKey } from "../console/api.js";
import { withExamples } from "./examples.js";

const FIRST = ["list_models", "put_session", "step", "sequence"]; // As a newcomer needs them
const element = (id) => document.getElementById(id);

async function get(path, key) {
  const reply = await fetch(path, { headers: key ? { Authorization: `Bearer ${key}` } : {} });
  const fields = await reply.json();
  if (!reply.ok) throw Object.assign(new Error(fields.error), { status: reply.status });
  return fields;
}

function rank(operation) {
  const place = FIRST.indexOf(operation.getIn(["operation", "operationId"]));
  return place < 0 ? FIRST.length : place;
}

/** Swagger UI's Logout would forget only its own copy of the key, and leave it in the calls that it has printed. */
function signOut() {
  forgetKey();
  element("api").replaceChildren();
  location.reload();
}

function show(description, model, key) {
  const servers = [{ url: new URL(".", location).href.slice(0, -1) }]; // A proxy may add a prefix.
  const target = document.createElement("div");
  element("api").replaceChildren(target);
  const ui = SwaggerUIBundle({
    domNode: target,
    spec: { ...withExamples(description, model), servers },
    tryItOutEnabled: true,
    validatorUrl: null,
    defaultModelsExpandDepth: 0,
    operationsSorter: (one, other) => rank(one) - rank(other),
    plugins: [() => ({ statePlugins: { auth: { wrapActions: { logout: () => signOut } } } })],
    onComplete: () => key && ui.preauthorizeApiKey("key", key),
  });
}

async function load(key) {
  try {
    const [description, { models }] = await Promise.all([get("openapi.json", key), get("v1/models", key)]);
    if (key) setKey(key);
    element("sign-in").hidden = true;
    element("choice").hidden = !models.length;
    element("notice").textContent = models.length ? "" : "No model is served, so there are no examples.";
    element("model").replaceChildren(...models.map(({ name }) => new Option(name)));
    element("model").onchange = ({ target }) => show(description, models[target.selectedIndex], key);
    show(description, models[0], key);
  } catch (error) {
    const needsKey = error.status === 401;
    element("sign-in").hidden = !needsKey;
    const problem = needsKey ? "That key is not one of this server's." : `The API could not be read: ${error.message}`;
    element("notice").textContent = needsKey && !key ? "This server needs an API key." : problem;
  }
}

element("sign-in").onsubmit = (event) => {
  event.preventDefault();
  load(element("key").value.trim());
  element("key").value = "";
};
load(keptKey());
