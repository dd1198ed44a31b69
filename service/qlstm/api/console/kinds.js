// What a model does, worked out from its description, so that it holds for any bundle.

import { counted } from "./page.js";

export const ROLES = ["filter", "transcribe", "detect"];

/** The query's name for a model that /v1/audio takes, or else null. */
export function roleOf(model) {
  if (!takesSamples(model) || model.outputs.length > 1) return null;
  return model.gives_tokens ? "transcribe" : model.gives_audio ? "filter" : model.output.size === 1 ? "detect" : null;
}

/** A model with several inputs cannot be fed from one run of samples. */
export const takesSamples = (model) => Boolean(model.sample_rate) && model.inputs.length === 1;

export function describe(model) {
  const audio = `${model.sample_rate / 1000} kHz audio`;
  const job = { filter: "Cleans", transcribe: "Transcribes", detect: "Detects speech in" }[roleOf(model)];
  if (job) return `${job} ${audio}`;
  const numbers = counted(model.input.size, model.vocabulary ? "token" : "reading");
  const gives = model.gives_audio ? "audio" : counted(model.output.size, "value");
  return `Takes ${model.sample_rate ? audio : `${numbers} a step`}, and gives ${gives}`;
}
