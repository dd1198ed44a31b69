// The server's public HTTP interface. Paths are relative, so a proxy may serve all of it under a prefix.

import { sleep } from "./page.js";

const KEY_ITEM = "qlstm-key";
const REPLY_SECONDS = 30;
const FILE_SECONDS = 120;
const PATIENCE_SECONDS = 30; // After a failure, in which a run keeps trying
const RETRY_MILLISECONDS = 250;
const PASSING_STATUSES = [429, 502, 503, 504];
const SESSION_TTL_SECONDS = 300; // Ends a session whose tab crashed

export const key = () => sessionStorage.getItem(KEY_ITEM);
export const setKey = (text) => sessionStorage.setItem(KEY_ITEM, text);
export const forgetKey = () => sessionStorage.removeItem(KEY_ITEM);

// Back may restore a page as it was left, with a key that has since been given up.
let keyOnLeaving;
addEventListener("pagehide", () => (keyOnLeaving = key()));
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted || key() === keyOnLeaving) return;
  document.body.hidden = true;
  location.reload();
});

export const modelPath = (model) => `v1/models/${encodeURIComponent(model.name)}`;

/** The reply, read `as` json, text or blob, or by a function. A refusal throws its message, `code` and `status`. */
export async function request(method, path, { as = "json", seconds = REPLY_SECONDS, signal, type, ...options } = {}) {
  const headers = { ...(type && { "Content-Type": type }), ...(key() && { Authorization: `Bearer ${key()}` }) };
  const limits = AbortSignal.any([AbortSignal.timeout(1000 * seconds), ...(signal ? [signal] : [])]);
  let response;
  try {
    response = await fetch(path, { method, headers, cache: "no-store", signal: limits, ...options });
    if (response.ok) return await (typeof as === "function" ? as(response) : response[as]());
  } catch {
    signal?.throwIfAborted();
    throw Object.assign(new Error("the server does not answer"), { unanswered: true });
  }
  const { status } = response;
  const { error = `the server answered ${status}`, code } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error), { code, status });
}

/** For a request that is safe to send again: it outlasts a short cut in the network, or a restart. */
async function insist(method, path, options) {
  let deadline;
  for (;;) {
    try {
      return await request(method, path, options);
    } catch (error) {
      deadline ??= performance.now() + 1000 * PATIENCE_SECONDS;
      if (!(error.unanswered || PASSING_STATUSES.includes(error.status)) || performance.now() > deadline) throw error;
      await sleep(RETRY_MILLISECONDS);
    }
  }
}

/** The server reads tables, so the rules are those of `qlstm run`. */
export async function readTable(model, file, columns, signal) {
  const query = new URLSearchParams({ version: model.version, ...(columns && { columns }) });
  const options = { body: await file.arrayBuffer(), type: "text/csv", seconds: FILE_SECONDS, signal };
  return insist("POST", `${modelPath(model)}/csv?${query}`, options);
}

/** A new session, which is deleted when `signal` aborts. */
export async function openSession(model, signal) {
  // With an id of our own and numbered steps, every request is safe to send again.
  const path = `v1/sessions/console-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;
  const send = (method, route, fields) =>
    insist(method, path + route, { signal, ...(fields && { body: JSON.stringify(fields), type: "application/json" }) });
  const close = () => request("DELETE", path, { keepalive: true }).catch(() => {}); // Failing that, it expires.
  signal.throwIfAborted();
  signal.addEventListener("abort", close);
  await send("PUT", "", { model: model.name, version: model.version, ttl: SESSION_TTL_SECONDS });
  let step = 0;
  return {
    lag: model.lag,
    clipped: 0,
    async advance(steps) {
      const input = steps.map((values) => [...values]);
      const reply = await send("POST", "/sequence", { input, step, by_name: false });
      step = reply.step;
      this.clipped += reply.clipped ?? 0;
      return reply.output;
    },
    hasCells: !model.window && model.layers.some((layer) => layer.kind === "lstm"),
    cells: async () => (await send("GET", "/cells")).layers.flatMap((layer) => layer.cell_state),
  };
}
