// A call on the /v1/audio socket. It has the interface of a session, and ends when `signal` aborts.

import { key } from "./api.js";
import { asSteps } from "./page.js";

const REPLY_SECONDS = 10;

/** The query's name for a model that /v1/audio takes: filter or detect. */
export function roleOf({ sample_rate: rate, gives_audio: givesAudio, inputs, outputs, output }) {
  if (!rate || inputs.length > 1 || outputs.length > 1) return null;
  return givesAudio ? "filter" : output.size === 1 ? "detect" : null;
}

/** The key goes as a subprotocol, and those cannot hold some signs. */
export const canCall = (model) => Boolean(roleOf(model)) && /^[\w.~+-]*$/.test(key() ?? "");

export async function openCall(model, signal) {
  const role = roleOf(model);
  const url = new URL("v1/audio", location.href.replace(/^http/, "ws"));
  const format = { sample_rate: model.sample_rate, encoding: "float32" };
  url.search = new URLSearchParams({ [role]: model.name, ...format, probabilities: role === "detect" });
  signal.throwIfAborted();
  const socket = Object.assign(new WebSocket(url, key() ? ["bearer", key()] : []), { binaryType: "arraybuffer" });
  signal.addEventListener("abort", () => socket.close());

  const values = []; // Samples or probabilities that have come back
  let [ready, failure, wake] = [null, null, () => {}];
  const fail = (reason) => {
    failure ??= reason;
    wake();
  };
  // A browser does not show a page why a handshake was refused.
  const refused = "the server took no call; it may be full or away, or a proxy may not pass WebSockets";
  socket.onclose = () => fail(ready ? "the connection was lost" : refused);
  socket.onmessage = ({ data }) => {
    const event = typeof data === "string" ? JSON.parse(data) : null;
    if (!event) for (const sample of new Float32Array(data)) values.push(sample);
    else if (event.type === "probability") values.push(event.value);
    else if (event.type === "ready") ready = event;
    else if (event.type === "error") fail(event.error);
    wake();
  };
  async function until(condition) {
    const timer = setTimeout(fail, 1000 * REPLY_SECONDS, "the server does not answer");
    while (!condition() && !failure) await new Promise((resolve) => (wake = resolve));
    clearTimeout(timer);
    if (failure) throw new Error(failure);
  }

  await until(() => ready);
  return {
    lag: ready.delay,
    async advance(steps) {
      const count = steps.length * model.output.size;
      if (failure) throw new Error(failure);
      socket.send(Float32Array.from(steps.flat()));
      await until(() => values.length >= count);
      return asSteps(values.splice(0, count), model.output.size);
    },
  };
}
