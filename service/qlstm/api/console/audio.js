// Audio through /v1/audio: a call for the microphone, and a request for a file. Each has the interface of a session,
// and also what it has `found`: the turns of `speech`, and the `text`.

import { key, request } from "./api.js";
import { roleOf } from "./kinds.js";
import { asSteps, byId } from "./page.js";
import { readRecording } from "./recordings.js";

const REPLY_SECONDS = 10;
const FILE_SECONDS = 3600;

const strength = () => byId("strength").value / 100;

/** The key goes as a subprotocol, and those cannot hold some signs. */
export const canCall = (model) => Boolean(roleOf(model)) && /^[\w.~+-]*$/.test(key() ?? "");

function pathFor(model, format) {
  const options = { filter: { strength: strength() }, detect: { probabilities: true } }[roleOf(model)];
  return `v1/audio?${new URLSearchParams({ [roleOf(model)]: model.name, ...options, ...format })}`;
}

const readAudio = async (reply) => ({ wav: await reply.blob(), clipped: Number(reply.headers.get("X-Clipped")) });

export async function postRecording(model, file, signal) {
  const as = model.gives_audio ? readAudio : "json";
  const reply = await request("POST", pathFor(model), { body: file, as, seconds: FILE_SECONDS, signal });
  const { wav = null, clipped = 0 } = reply;
  const values = wav ? (await readRecording(model, wav)).values : (reply.probabilities ?? []).map(({ value }) => value);
  const { size } = model.output;
  const advance = (steps) => asSteps(new Float32Array(steps.length * size).map((_, at) => values[at] ?? 0), size);
  return { lag: 0, wav, clipped, found: wav ? {} : reply, advance };
}

/** The call ends when `signal` aborts. */
export async function openCall(model, signal) {
  const path = pathFor(model, { sample_rate: model.sample_rate, encoding: "float32" });
  const url = new URL(path, location.href.replace(/^http/, "ws"));
  signal.throwIfAborted();
  const socket = Object.assign(new WebSocket(url, key() ? ["bearer", key()] : []), { binaryType: "arraybuffer" });
  signal.addEventListener("abort", () => socket.close());

  const values = []; // Samples or probabilities that have come back
  const found = { filter: {}, detect: { speech: [] }, transcribe: { text: "" } }[roleOf(model)];
  let [ready, failure, wake, finalText] = [null, null, () => {}, ""];
  const fail = (reason) => {
    failure ??= reason;
    wake();
  };
  const handlers = {
    ready: (event) => (ready = event),
    error: ({ error }) => fail(error),
    probability: ({ value }) => values.push(value),
    speech_start: ({ time }) => found.speech.push({ start: time, end: Infinity }),
    speech_end: ({ time }) => (found.speech.at(-1).end = time),
    text({ text, final, joins }) {
      found.text = finalText + (joins ? "" : " ") + text;
      if (final) finalText = found.text;
    },
  };
  // A browser does not show a page why a handshake was refused.
  const refused = "the server took no call; it may be full or away, or a proxy may not pass WebSockets";
  socket.onclose = () => fail(ready ? "the connection was lost" : refused);
  socket.onmessage = ({ data }) => {
    const event = typeof data === "string" ? JSON.parse(data) : null;
    if (event) handlers[event.type]?.(event);
    else for (const sample of new Float32Array(data)) values.push(sample);
    wake();
  };
  async function until(condition) {
    const timer = setTimeout(fail, 1000 * REPLY_SECONDS, "the server does not answer");
    while (!condition() && !failure) await new Promise((resolve) => (wake = resolve));
    clearTimeout(timer);
    if (failure) throw new Error(failure);
  }

  await until(() => ready);
  const setStrength = () => socket.send(JSON.stringify({ type: "set", strength: strength() }));
  byId("strength").addEventListener("input", setStrength, { signal });
  return {
    lag: ready.delay,
    found,
    async advance(steps) {
      const count = steps.length * model.output.size;
      if (failure) throw new Error(failure);
      socket.send(Float32Array.from(steps.flat()));
      if (model.gives_tokens) values.push(...Array(count).fill(0)); // A recogniser sends text instead.
      await until(() => values.length >= count);
      return asSteps(values.splice(0, count), model.output.size);
    },
  };
}
