// Polls the server, and asks for a key when it wants one.

import * as api from "./api.js";
import { addReading } from "./charts.js";
import { showModels } from "./models.js";
import { byId, setText, sleep } from "./page.js";
import { clearTrial } from "./trial.js";

const POLL_MILLISECONDS = 1000;
const PROBE_SECONDS = 2.5;
const READING_SECONDS = 10;

// The server logs each refusal. So once it wants a key, it is asked without one again only if it may have restarted.
let wantsKey = false;

function showHealth(label, problem) {
  if (label !== byId("health").textContent) wantsKey = false;
  setText("health", label);
  byId("health").className = problem ? "bad" : "good";
  setText("server-error", problem ? `Trying again, because ${problem.message}.` : "");
}

async function refreshHealth() {
  try {
    const { device, kernels } = await api.request("GET", "readyz", { seconds: PROBE_SECONDS });
    setText("device", `${device} · ${kernels} kernels`);
    showHealth("Serving");
  } catch (error) {
    const refusal = error.message.includes("shutting down") ? "Stopping" : "Not ready";
    showHealth(error.unanswered ? "Not answering" : refusal, error);
    if (error.unanswered) addReading(null, performance.now() / 1000, performance.now() / 1000);
  }
}

async function refreshCharts() {
  const asked = performance.now();
  const text = await api.request("GET", "metrics", { as: "text", seconds: READING_SECONDS }).catch(() => null);
  addReading(text, asked / 1000, performance.now() / 1000);
}

function showKeyForm(needed) {
  wantsKey = needed;
  const appears = needed && byId("key-form").hidden;
  byId("key-form").hidden = !needed;
  byId("workspace").hidden = byId("notices").hidden = needed;
  byId("sign-out").hidden = !api.key();
  if (appears) byId("key").focus();
  if (!needed) setText("key-error", "");
}

async function refreshModels() {
  const key = api.key();
  if (wantsKey && !key) return;
  const listing = await api.request("GET", "v1/models", { seconds: READING_SECONDS }).catch((error) => error);
  if (key !== api.key()) return; // The reply is about an earlier key.
  setText("models-error", listing.status === 403 ? `The models cannot be listed: ${listing.message}.` : "");
  if (listing.code === "unauthorized") {
    if (key) setText("key-error", "That key is not one of this server's.");
    api.forgetKey();
    showKeyForm(true);
  } else if (listing.models) {
    showModels(listing);
    showKeyForm(false);
  }
}

byId("key-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (!/^[!-~]+$/.test(key)) return setText("key-error", "A key has only ASCII letters, digits and signs.");
  api.setKey(key);
  await refreshModels();
  byId("models").querySelector(":checked")?.focus();
});

byId("key").addEventListener("input", () => setText("key-error", ""));

byId("sign-out").addEventListener("click", () => {
  clearTrial(); // First, since deleting its session takes the key.
  api.forgetKey();
  showKeyForm(true);
});

// Each has a loop of its own, so that a slow reply to one does not hold up the status.
[refreshHealth, refreshCharts, refreshModels].forEach(async (refresh) => {
  for (;;) {
    await refresh().catch(reportError);
    await sleep(POLL_MILLISECONDS);
  }
});
