// Where steps come from. A source has `pieces`, which are arrays of steps, and may have `notes`. A file's also has its
// `total` of steps, and a recording's has the `file` and its `length` in samples.

import { readTable, request } from "./api.js";
import { roleOf, takesSamples } from "./kinds.js";
import { asSteps, sleep, sizeOf } from "./page.js";
import { readRecording } from "./recordings.js";

const MAX_PIECE_VALUES = 32_768; // In a request or its reply
const FILE_PIECES = 160;
const SAMPLE_STEPS = 80;
const MAX_WAITING_SECONDS = 10; // Of the microphone's audio that is not yet sent
const MAX_MICROPHONE_SAMPLES = 15 << 20;
const MICROPHONE_PAUSE_MILLISECONDS = 40;

const maxPieceSteps = (model) => Math.ceil(MAX_PIECE_VALUES / Math.max(model.input.size, model.output.size));

export const isTable = (file) => /\.(csv|tsv|txt)$/i.test(file.name);

export async function fileSource(model, file, columns, signal) {
  if (isTable(file)) {
    const { input, notes } = await readTable(model, file, columns, signal).catch(({ message }) => {
      throw new Error(message.replace("with --columns", "in the Columns field"));
    });
    return { ...inPieces(model, Float32Array.from(input.flat())), notes };
  }
  if (!model.sample_rate) throw new Error("this model takes no audio; expected a name that ends in .csv");
  const { values, length } = await readRecording(model, file);
  if (!roleOf(model)) return { ...inPieces(model, values), length };
  const steps = asSteps(values, model.input.size);
  return { total: steps.length, pieces: [steps], file };
}

/** Noisy speech, or else slow waves within the input's range, and token ids in turn. */
export async function sampleSource(model, signal) {
  if (takesSamples(model)) {
    return fileSource(model, new File([await request("GET", "console/sample.wav", { as: "blob", signal })], "sample"));
  }
  const { size, dtype, scale, zero_point: zero } = model.input;
  const vocabularies = model.inputs.flatMap((port) => Array(sizeOf(port)).fill(port.vocabulary));
  const values = new Float32Array(SAMPLE_STEPS * size).map((_, at) => {
    const [step, column] = [Math.floor(at / size), at % size];
    const wave = Math.sin(step / 5 + column) / 2;
    if (vocabularies[column]) return (step + column) % vocabularies[column];
    return scale ? (127 * wave + (dtype === "uint8" ? 128 : 0) - zero) * scale : wave;
  });
  return { ...inPieces(model, values), notes: ["the input is made up, so the output shows only that the model runs"] };
}

/** Each piece gives the picture of the cell state a column. */
function inPieces(model, values) {
  const { size } = model.input;
  const total = values.length / size;
  const length = Math.min(Math.ceil(total / FILE_PIECES), maxPieceSteps(model));
  function* pieces() {
    for (let start = 0; start < total; start += length) {
      yield asSteps(values.subarray(start * size, (start + length) * size), size);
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
