// Refuses the WAV files of which a browser would silently lose sound. The limits are those of files/wav.py.

const TAGS = /^(LIST|id3 |ID3|TAG|APET)/;
const MOST_PADDING = 512;
const CANCELLED = 0.25; // Of the power that unrelated channels would mix to

/** Browsers stop at the length that the header states, so only other chunks may follow the samples. */
export function checkLength(buffer) {
  const bytes = new Uint8Array(buffer);
  const nameAt = (at) => String.fromCharCode(...bytes.subarray(at, at + 4));
  const endOf = (at) => at + 8 + new DataView(buffer).getUint32(at + 4, true);
  const isChunk = (at) => at + 8 <= bytes.length && /^[ -~]{4}$/.test(nameAt(at)) && endOf(at) <= bytes.length;
  const isTag = (at) => TAGS.test(nameAt(at));
  if (nameAt(0) !== "RIFF") return;
  let at = 12;
  let previous = "";
  while (nameAt(at) !== "RIFF" && isChunk(at)) {
    previous = nameAt(at);
    const end = endOf(at);
    at = (end - at) % 2 && !bytes[end] ? end + 1 : end; // Some writers leave out the padding of an odd size.
  }
  if (nameAt(at) === "RIFF") throw new Error("it is several WAV files joined; `qlstm run` reads them all");
  const isPadding = bytes.length - at < MOST_PADDING && !bytes.subarray(at).some(Boolean);
  if (previous === "data" && !isTag(at) && !isPadding) {
    throw new Error("its header states too short a length; `qlstm run` reads all of it");
  }
}

/** The mean of the channels, unless that loses the sound. */
export function mix(channels) {
  const samples = new Float32Array(channels[0].length);
  for (const channel of channels) channel.forEach((sample, index) => (samples[index] += sample / channels.length));
  const unrelated = channels.reduce((sum, channel) => sum + variance(channel), 0) / channels.length ** 2;
  if (variance(samples) < CANCELLED * unrelated) {
    throw new Error("its channels cancel when mixed; pick one with `qlstm run --channel 1`");
  }
  return samples;
}

function variance(samples) {
  const mean = samples.reduce((sum, sample) => sum + sample, 0) / samples.length;
  return samples.reduce((sum, sample) => sum + (sample - mean) ** 2, 0) / samples.length;
}
