// Fills the API's description with requests that one served model accepts.

const JSON_TYPE = "application/json";
const MSGPACK_TYPE = "application/msgpack";

// By operation. Any model takes zeros, as real values, samples or token ids.
function bodies(model, id) {
  const step = Array(model.input.size).fill(0);
  const ports = model.inputs.length > 1 || model.outputs.length > 1 ? model.inputs : null;
  const triton = { inputs: (ports ?? [{ name: "input", shape: [step.length] }]).map(tritonInput) };
  return {
    create_session: { model: model.name },
    put_session: { model: model.name },
    move_sessions: { model: model.name, ids: [id] },
    step: { input: step },
    sequence: { input: [step, step] },
    infer: { input: [step, step] },
    reset: {},
    fork: {},
    delete_sessions: { ids: [id] },
    v2_infer: triton,
    v2_infer_of_version: triton,
  };
}

function tritonInput({ name, shape }) {
  const data = Array(shape.reduce((size, length) => size * length, 1)).fill(0);
  return { name, datatype: "FP32", shape: [1, ...shape], data };
}

export function withExamples(description, model) {
  const filled = structuredClone(description);
  const operations = Object.values(filled.paths).flatMap(Object.values);
  // A form can neither write nor show msgpack.
  for (const { requestBody, responses } of operations) {
    for (const body of [requestBody, ...Object.values(responses)]) delete body?.content?.[MSGPACK_TYPE];
  }
  if (!model) return filled;
  const id = `try-${model.name.replace(/[^\w.-]/g, "_")}`.slice(0, 128);
  const inPath = { id, name: model.name, version: model.version };
  const examples = bodies(model, id);
  for (const { operationId, parameters = [], requestBody } of operations) {
    for (const parameter of parameters) if (parameter.in === "path") parameter.example = inPath[parameter.name];
    if (operationId in examples) {
      requestBody.content[JSON_TYPE].examples = { example: { summary: model.name, value: examples[operationId] } };
    }
  }
  return filled;
}
