// Audio files. The browser decodes them to draw and play them, and for the models that /v1/audio does not take.

import { roleOf } from "./kinds.js";
import { sizeOf } from "./page.js";

const MAX_BYTES = 64 << 20;
const MAX_SAMPLES = 1 << 25;
const CANCELLED = 0.25; // Of the power that unrelated channels would mix to
const MOST_PADDING = 512;

/** A recording as the model's `values`, step after step, and its `length` in samples at the model's rate. */
export async function readRecording(model, file) {
  const { sample_rate: rate, inputs, input } = model;
  const tooLong = new Error("the recording is too long for the page; give it to `qlstm run` instead");
  if (file.name && file.size > MAX_BYTES) throw tooLong; // The server's WAV has no name, and may be larger.
  const bytes = mendWav(await file.arrayBuffer());
  const sound = await new OfflineAudioContext(1, 1, rate).decodeAudioData(bytes).catch(() => {
    const expected = "audio, such as a WAV, FLAC, Ogg or MP3 file";
    throw new Error(`this browser cannot decode it; expected ${expected}. If it is one, give it to \`qlstm run\``);
  });
  if (sound.length * sound.numberOfChannels > MAX_SAMPLES) throw tooLong;
  let channels = Array.from({ length: sound.numberOfChannels }, (_, index) => sound.getChannelData(index));
  if (inputs.length === 1) channels = [mix(channels, !roleOf(model))];
  const hop = sizeOf(inputs[0]);
  if (channels.length !== inputs.length || inputs.some((port) => sizeOf(port) !== hop)) {
    const names = inputs.map((port) => port.name).join(", ");
    throw new Error(`found ${channels.length} channel(s); expected one for each of the inputs ${names}, all audio`);
  }
  const values = new Float32Array(Math.ceil(sound.length / hop) * input.size);
  for (let start = 0; start < sound.length; start += hop) {
    channels.forEach((each, port) => values.set(each.subarray(start, start + hop), start * inputs.length + port * hop));
  }
  return { values, length: sound.length };
}

function mix(channels, feedsModel) {
  const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
  const power = (samples) => mean(samples.map((sample) => sample ** 2)) - mean(samples) ** 2;
  if (channels.length === 1) return channels[0];
  const mixed = channels[0].map((_, at) => channels.reduce((sum, each) => sum + each[at], 0) / channels.length);
  if (feedsModel && power(mixed) < (CANCELLED * mean(channels.map(power))) / channels.length) {
    throw new Error("its channels cancel when mixed; pick one with `qlstm run --channel`");
  }
  return mixed;
}

/** A browser reads only as many samples as the header states, which is too few if the recorder was cut short. */
function mendWav(bytes) {
  const view = new DataView(bytes);
  const name = (at) => String.fromCharCode(...new Uint8Array(bytes.slice(at, at + 4)));
  const size = (at) => (at + 8 <= bytes.byteLength ? view.getUint32(at + 4, true) : Infinity);
  const next = (at) => at + 8 + 2 * Math.ceil(size(at) / 2);
  if (name(0) !== "RIFF") return bytes;
  let data = 12;
  while (data < bytes.byteLength && name(data) !== "data") data = next(data);
  const rest = next(data);
  if (rest + MOST_PADDING > bytes.byteLength) return bytes;
  if (name(rest) === "RIFF") throw new Error("it is several files joined; give it to `qlstm run` instead");
  const isChunk = /^[ -~]{4}$/.test(name(rest)) && next(rest) <= bytes.byteLength + 1;
  if (!isChunk && !/^(ID3|TAG|APET)/.test(name(rest))) view.setUint32(data + 4, bytes.byteLength - data - 8, true);
  return bytes;
}

/** A WAV file of float32 samples, whose channels are interleaved. */
export function wavFile(samples, channels, rate) {
  const words = (...values) => Uint32Array.from(values);
  const format = words(16, 3 | (channels << 16), rate, 4 * channels * rate, (4 * channels) | (32 << 16));
  const size = samples.byteLength;
  return new Blob(["RIFF", words(36 + size), "WAVEfmt ", format, "data", words(size), samples], { type: "audio/wav" });
}
