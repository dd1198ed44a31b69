// Where steps come from. A source has `pieces`, which yields arrays of steps, and `span`, the steps that the plot shows.
// It may have `notes` on how its file was read.

import { readCsv } from "./api.js";
import { sleep } from "./page.js";
import { checkLength, mix } from "./wav.js";

const MAX_WAV_BYTES = 64 << 20;
const MAX_PIECE_VALUES = 32_768; // In a request or its reply
const FILE_PIECES = 160;
const MAX_PAUSE_MILLISECONDS = 30;
const MICROPHONE_SECONDS = 10; // On the plot, and also the most that may wait to be sent
const MICROPHONE_PAUSE_MILLISECONDS = 40;

const maxPieceSteps = (model) => Math.ceil(MAX_PIECE_VALUES / Math.max(model.input.size, model.output.size));

/** A model with several inputs cannot be fed from one run of samples. */
export const takesSamples = (model) => Boolean(model.sample_rate) && model.inputs.length === 1;

export const isTable = (file) => /\.(csv|tsv|txt)$/i.test(file.name);

export async function fileSource(model, file, columns) {
  if (isTable(file)) {
    const { input: steps, notes } = await readCsv(model, file, columns).catch((error) => {
      throw new Error(error.message.replace("with --columns", "in the Columns field"));
    });
    return { ...inPieces(model, steps.length, (start, end) => steps.slice(start, end)), notes };
  }
  if (!takesSamples(model)) {
    const takes = model.sample_rate ? "has several inputs" : "takes no audio";
    throw new Error(`this model ${takes}; expected a name that ends in .csv`);
  }
  const samples = await readAudio(file, model.sample_rate);
  const { size } = model.input;
  return inPieces(model, Math.ceil(samples.length / size), (start, end) => asSteps(samples, size, start, end));
}

/** Audio goes at its own speed or faster, so that one can watch it and need not wait. */
function inPieces(model, total, slice) {
  const length = Math.min(Math.ceil(total / FILE_PIECES), maxPieceSteps(model));
  const milliseconds = model.sample_rate ? (1000 * length * model.input.size) / model.sample_rate : 0;
  async function* pieces() {
    for (let start = 0; start < total; start += length) {
      const pause = document.hidden ? null : sleep(Math.min(milliseconds, MAX_PAUSE_MILLISECONDS));
      yield slice(start, Math.min(start + length, total));
      await pause;
    }
  }
  return { span: total, pieces: pieces() };
}

/** Steps `start` to `end` of a run of samples. Silence fills the last one. */
function asSteps(samples, size, start, end) {
  return Array.from({ length: end - start }, (_, step) =>
    Array.from({ length: size }, (_, index) => samples[(start + step) * size + index] ?? 0),
  );
}

/** The mean of the file's channels, at the model's rate. */
async function readAudio(file, sampleRate) {
  if (file.size > MAX_WAV_BYTES) {
    throw new Error(`the file has more than ${MAX_WAV_BYTES >> 20} MiB; give it to \`qlstm run\` instead`);
  }
  const context = audioContext(OfflineAudioContext, { length: 1, sampleRate });
  const bytes = await file.arrayBuffer();
  checkLength(bytes);
  const audio = await context.decodeAudioData(bytes).catch(() => {
    throw new Error("the browser found no audio in it; expected a WAV file");
  });
  return mix(Array.from({ length: audio.numberOfChannels }, (_, channel) => audio.getChannelData(channel)));
}

function audioContext(Context, options) {
  try {
    return new Context(options);
  } catch {
    throw new Error(`this browser has no audio at the model's ${options.sampleRate} Hz; give the samples as CSV`);
  }
}

export async function microphoneSource(model, signal) {
  if (!navigator.mediaDevices) throw new Error("browsers offer it only to pages on localhost or HTTPS");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
    const denied = error.name === "NotAllowedError";
    throw new Error(denied ? "it is blocked; allow it in the browser's settings for this site" : error.message);
  });
  const [track] = stream.getAudioTracks();
  if (signal.aborted) track.stop();
  signal.throwIfAborted();
  signal.addEventListener("abort", () => track.stop());

  const { sample_rate: sampleRate, input: { size } } = model;
  const context = audioContext(AudioContext, { sampleRate });
  signal.addEventListener("abort", () => context.close());
  await context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
  const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
  const capture = new AudioWorkletNode(context, "capture", mono);
  const waiting = [];
  capture.port.onmessage = ({ data }) => waiting.push(...data);
  context.createMediaStreamSource(stream).connect(capture);

  const span = Math.ceil((MICROPHONE_SECONDS * sampleRate) / size);
  async function* pieces() {
    while (!signal.aborted) {
      const ready = Math.floor(waiting.length / size);
      if (track.readyState === "ended") throw new Error("it was disconnected");
      if (ready > span) throw new Error(`the server fell more than ${MICROPHONE_SECONDS} seconds behind`);
      const count = Math.min(ready, maxPieceSteps(model));
      if (count) yield asSteps(waiting.splice(0, count * size), size, 0, count);
      else await sleep(MICROPHONE_PAUSE_MILLISECONDS);
    }
  }
  return { span, pieces: pieces(), endless: true };
}
