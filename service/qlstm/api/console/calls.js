// The calls to copy for the chosen model. They name the key by its variable, and never hold it.

import { key, modelPath } from "./api.js";
import { roleOf } from "./kinds.js";
import { byId, setText } from "./page.js";

const MOST_ZEROS_WRITTEN = 16;

const forShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function showCalls(model) {
  byId("calls").hidden = !model;
  if (!model) return;
  setText("calls-title", `Call ${model.name}`);
  byId("sample-link").hidden = !roleOf(model);
  const needsKey = key() ? "# First set the environment variable QLSTM_API_KEY to your key.\n" : "";
  setText("curl", needsKey + curl(model));
  setText("python", needsKey + python(model));
}

function curl(model) {
  const [role, { size }] = [roleOf(model), model.input];
  const zeros = size > MOST_ZEROS_WRITTEN ? `'"$(yes 0 | head -n ${size} | paste -sd, -)"'` : Array(size).fill(0);
  const path = role ? `v1/audio?${role}=${encodeURIComponent(model.name)}` : `${modelPath(model)}/infer`;
  const audio = `--data-binary @sample.wav${role === "filter" ? " --fail-with-body -o clean.wav" : ""}`;
  return [
    `curl ${forShell(new URL(path, location).href)}`,
    ...(key() ? ['-H "Authorization: Bearer $QLSTM_API_KEY"'] : []),
    role ? audio : `-H 'Content-Type: application/json' -d '{"input": [[${zeros}]]}'`,
  ].join(" \\\n  ");
}

function python(model) {
  const [name, address] = [model.name, new URL(".", location).href.slice(0, -1)].map((text) => JSON.stringify(text));
  const recording = {
    filter: `with open("clean.wav", "wb") as file:\n    file.write(client.clean("sample.wav", filter=${name}))`,
    detect: `print(client.find_speech("sample.wav", detect=${name}))`,
    transcribe: `print(client.transcribe("sample.wav", transcribe=${name})["text"])`,
  }[roleOf(model)];
  const zeros = `[${model.vocabulary ? "0" : "0.0"}] * ${model.input.size}`;
  const step = `with client.session(${name}) as session:\n    print(session.step(${zeros}))`;
  return `${key() ? "import os\n\n" : ""}import qlstm

client = qlstm.Client(${address}${key() ? ', api_key=os.environ["QLSTM_API_KEY"]' : ""})
${recording ?? step}`;
}

for (const id of ["curl", "python"]) {
  byId(`copy-${id}`).addEventListener("click", async () => {
    getSelection().selectAllChildren(byId(id)); // Without HTTPS, a page gets no clipboard.
    const copied = await navigator.clipboard?.writeText(byId(id).textContent).then(() => true, () => false);
    setText(`copy-${id}`, copied ? "Copied" : "Selected");
  });
  byId(`copy-${id}`).addEventListener("blur", () => setText(`copy-${id}`, "Copy"));
}
