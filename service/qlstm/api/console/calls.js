// The calls to copy for the chosen model. They name the key by its variable, and never hold it.

import { key, modelPath } from "./api.js";
import { byId, setText } from "./page.js";

const MOST_ZEROS_WRITTEN = 16;

const forShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function showCalls(model) {
  byId("calls").hidden = !model;
  if (!model) return;
  setText("calls-title", `Call ${model.name}`);
  setText("curl", curl(model));
  setText("python", python(model));
}

function curl(model) {
  const { size } = model.input;
  const zeros = size > MOST_ZEROS_WRITTEN ? `'"$(yes 0 | head -n ${size} | paste -sd, -)"'` : Array(size).fill(0);
  return [
    `curl ${forShell(new URL(`${modelPath(model)}/infer`, location).href)}`,
    ...(key() ? ['-H "Authorization: Bearer $QLSTM_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d '{"input": [[${zeros}]]}'`,
  ].join(" \\\n  ");
}

function python({ name, input, inputs, sample_rate: sampleRate }) {
  const address = JSON.stringify(new URL(".", location).href.replace(/\/$/, ""));
  const audio = sampleRate ? `: samples from -1 to 1, at ${sampleRate} Hz` : "";
  return `${key() ? "import os\n\n" : ""}import numpy as np
import qlstm

client = qlstm.Client(${address}${key() ? ', api_key=os.environ["QLSTM_API_KEY"]' : ""})
step = np.zeros(${input.size}, np.float32)  # One step${inputs.length > 1 ? ", with all ports flattened" : audio}
with client.session(${JSON.stringify(name)}) as session:
    print(session.step(step))`;
}

for (const id of ["curl", "python"]) {
  byId(`copy-${id}`).addEventListener("click", async () => {
    getSelection().selectAllChildren(byId(id)); // Without HTTPS, a page gets no clipboard.
    const copied = await navigator.clipboard?.writeText(byId(id).textContent).then(() => true, () => false);
    setText(`copy-${id}`, copied ? "Copied" : "Selected");
  });
  byId(`copy-${id}`).addEventListener("blur", () => setText(`copy-${id}`, "Copy"));
}
