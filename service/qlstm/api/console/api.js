// The server's public HTTP interface. Paths are relative, so a proxy may serve all of it under a prefix.

const KEY_ITEM = "qlstm-key";
const TIMEOUT_MILLISECONDS = 30_000;
const SESSION_TTL_SECONDS = 300; // Ends a session whose tab crashed

export const hasKey = () => sessionStorage.getItem(KEY_ITEM) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY_ITEM, key);
export const forgetKey = () => sessionStorage.removeItem(KEY_ITEM);

/** The response to a request that succeeded. A refusal throws the server's message, with its `code`. */
export async function request(method, path, { body, type, keepalive } = {}) {
  const headers = {};
  if (type) headers["Content-Type"] = type;
  if (hasKey()) headers.Authorization = `Bearer ${sessionStorage.getItem(KEY_ITEM)}`;
  const signal = AbortSignal.timeout(TIMEOUT_MILLISECONDS);
  const response = await fetch(path, { method, headers, body, keepalive, signal }).catch(() => {
    throw new Error("the server does not answer");
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({}));
  throw Object.assign(new Error(refusal.error ?? `the server answered ${response.status}`), { code: refusal.code });
}

export const get = async (path) => (await request("GET", path)).json();

async function post(path, fields) {
  return (await request("POST", path, { body: JSON.stringify(fields), type: "application/json" })).json();
}

/** A CSV file's steps as `input`, with `notes`. The server reads it, so the rules are those of `qlstm run`. */
export async function readCsv(model, file, columns) {
  const query = new URLSearchParams({ version: model.version, ...(columns && { columns }) });
  const path = `v1/models/${encodeURIComponent(model.name)}/csv?${query}`;
  return (await request("POST", path, { body: await file.arrayBuffer(), type: "text/csv" })).json();
}

/** Calls `use` with a new session, and deletes that when `use` ends or the page closes. */
export async function withSession(model, use) {
  const { id } = await post("v1/sessions", { model: model.name, version: model.version, ttl: SESSION_TTL_SECONDS });
  const path = `v1/sessions/${id}`;
  const close = () => request("DELETE", path, { keepalive: true }).catch(() => {}); // Failing that, it expires.
  addEventListener("pagehide", close);
  let step = 0;
  try {
    await use({
      async advance(input) {
        const reply = await post(`${path}/sequence`, { input, step });
        step = reply.step;
        return reply.output;
      },
      cells: async () => (await get(`${path}/cells`)).layers.flatMap((layer) => layer.cell_state),
    });
  } finally {
    removeEventListener("pagehide", close);
    await close();
  }
}
