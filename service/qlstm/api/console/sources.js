// Where steps come from. A source has `pieces`, which yields arrays of steps. A file's also has its `total` of steps,
// a table's has `notes` on how it was read, and a recording's has the `file` and its `length` in samples.

import { readTable } from "./api.js";
import { asSteps, sleep, sizeOf } from "./page.js";
import { readRecording } from "./recordings.js";

const MAX_PIECE_VALUES = 32_768; // In a request or its reply
const FILE_PIECES = 160;
const MAX_PAUSE_MILLISECONDS = 30;
const MAX_WAITING_SECONDS = 10; // Of the microphone's audio that is not yet sent
const MAX_MICROPHONE_SAMPLES = 15 << 20;
const MICROPHONE_PAUSE_MILLISECONDS = 40;

const maxPieceSteps = (model) => Math.ceil(MAX_PIECE_VALUES / Math.max(model.input.size, model.output.size));

/** A model with several inputs cannot be fed from one run of samples. */
export const takesSamples = (model) => Boolean(model.sample_rate) && model.inputs.length === 1;

export const isTable = (file) => /\.(csv|tsv|txt)$/i.test(file.name);

/** `picked` holds the columns of a table, or the channel of a recording. */
export async function fileSource(model, file, picked, signal) {
  if (isTable(file)) {
    const { input, notes } = await readTable(model, file, picked, signal).catch(({ message }) => {
      throw new Error(message.replace("with --columns", "in the Columns field"));
    });
    return { ...inPieces(model, Float32Array.from(input.flat())), notes };
  }
  if (!model.sample_rate) throw new Error("this model takes no audio; expected a name that ends in .csv");
  const { values, length } = await readRecording(model, file, picked);
  return { ...inPieces(model, values), length, file };
}

/** Audio goes at its own speed or faster, so that one can watch it and need not wait. */
function inPieces(model, values) {
  const { size } = model.input;
  const total = values.length / size;
  const length = Math.min(Math.ceil(total / FILE_PIECES), maxPieceSteps(model));
  const milliseconds = model.sample_rate ? (1000 * length * sizeOf(model.inputs[0])) / model.sample_rate : 0;
  async function* pieces() {
    for (let start = 0; start < total; start += length) {
      const pause = document.hidden ? null : sleep(Math.min(milliseconds, MAX_PAUSE_MILLISECONDS));
      yield asSteps(values.subarray(start * size, (start + length) * size), size);
      await pause;
    }
    if (model.gives_audio && model.lag) yield pastTheLag(model, values.subarray(-size));
  }
  return { total, pieces: pieces() };
}

/** The silence that pushes out the end of the audio. Inputs of another size are controls, and stay as they are. */
function pastTheLag({ inputs, lag }, last) {
  const hop = sizeOf(inputs[0]);
  const isAudio = inputs.flatMap((port) => Array(sizeOf(port)).fill(sizeOf(port) === hop));
  return Array(Math.ceil(lag / hop)).fill(isAudio.map((audio, index) => (audio ? 0 : last[index])));
}

export async function microphoneSource(model, signal) {
  if (!navigator.mediaDevices) throw new Error("browsers offer it only to pages on localhost or HTTPS");
  // The browser's own denoiser would leave the model's nothing to do.
  const audio = { noiseSuppression: !model.gives_audio };
  const stream = await navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
    const denied = error.name === "NotAllowedError";
    throw new Error(denied ? "it is blocked; allow it in the browser's settings for this site" : error.message);
  });
  const [track] = stream.getAudioTracks();
  if (signal.aborted) track.stop();
  signal.throwIfAborted();
  signal.addEventListener("abort", () => track.stop());

  const { sample_rate: sampleRate, input: { size } } = model;
  const context = audioContext(sampleRate);
  signal.addEventListener("abort", () => context.close());
  await context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
  const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
  const capture = new AudioWorkletNode(context, "capture", mono);
  const waiting = [];
  capture.port.onmessage = ({ data }) => waiting.push(...data);
  context.createMediaStreamSource(stream).connect(capture);

  async function* pieces() {
    for (let sent = 0; !signal.aborted; ) {
      if (track.readyState === "ended") throw new Error("it was disconnected");
      if (sent > MAX_MICROPHONE_SAMPLES) throw new Error("the recording is as long as the page can keep");
      if (waiting.length > MAX_WAITING_SECONDS * sampleRate + size) {
        throw new Error(`the server fell more than ${MAX_WAITING_SECONDS} seconds behind`);
      }
      const count = Math.min(Math.floor(waiting.length / size), maxPieceSteps(model));
      sent += count * size;
      if (count) yield asSteps(waiting.splice(0, count * size), size);
      else await sleep(MICROPHONE_PAUSE_MILLISECONDS);
    }
  }
  return { pieces: pieces() };
}

export function audioContext(sampleRate) {
  try {
    return new AudioContext({ sampleRate });
  } catch {
    throw new Error(`this browser has no audio at the model's ${sampleRate} Hz`);
  }
}
