// Polls the server, and asks for a key when it wants one.

import * as api from "./api.js";
import { addReading } from "./charts.js";
import { showModels } from "./models.js";
import { byId, setText, sleep } from "./page.js";
import { offerTrial } from "./trial.js";

const POLL_MILLISECONDS = 1000;

function showHealth(problem) {
  setText("health", problem ? "Unavailable" : "Serving");
  byId("health").className = problem ? "bad" : "good";
  setText("server-error", problem ? `Trying again, because ${problem.message}.` : "");
}

async function refreshModels() {
  try {
    showModels(await api.get("v1/models"), offerTrial);
    byId("key-form").hidden = true;
    byId("workspace").hidden = false;
  } catch (error) {
    if (error.code !== "unauthorized") throw error;
    setText("key-error", api.hasKey() ? "That key is not one of this server's." : "");
    api.forgetKey();
    byId("workspace").hidden = true;
    byId("key-form").hidden = false;
    byId("key").focus();
  }
}

async function poll() {
  let metrics = null;
  try {
    metrics = await (await api.request("GET", "metrics")).text();
    const { device, kernels } = await api.get("healthz");
    setText("device", `${device} · ${kernels} kernels`);
    if (byId("key-form").hidden) await refreshModels();
    showHealth(null);
  } catch (error) {
    showHealth(error);
  }
  addReading(metrics);
}

byId("key-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (!/^[!-~]+$/.test(key)) return setText("key-error", "A key has only ASCII letters, digits and signs.");
  api.setKey(key);
  await refreshModels().catch(showHealth);
  byId("models").querySelector(":checked")?.focus();
});

for (;;) {
  await poll();
  await sleep(POLL_MILLISECONDS);
}
