// The live charts: each point is the difference between two readings of /metrics.

import { brief, byId, colour, onLookChange, stroke, surface, whole } from "./page.js";

const WINDOW_SECONDS = 60;
const MOST_DOUBT = 0.25; // Of an interval's length

// `value` gives NaN for an interval that has none, such as the mean size of no batches.
const CHARTS = {
  steps: { format: brief, value: ({ rise, seconds }) => rise("qlstm_steps_total") / seconds },
  latency: {
    format: (seconds) => `${brief(seconds * 1000)} ms`,
    value: ({ mean }) => mean("qlstm_server_seconds"),
  },
  batch: { format: brief, value: ({ mean }) => mean("qlstm_batch_sessions") },
  sessions: { format: whole, value: ({ now }) => now.qlstm_sessions },
};

let history = [];
let before = null;

/** Adds a reading of /metrics, which the server took between two times. Null is no reading, and leaves a gap. */
export function addReading(text, asked, answered) {
  const [time, doubt] = [(asked + answered) / 2, (answered - asked) / 2];
  const now = text === null ? null : totals(text);
  // A slow reply leaves the interval's length in doubt, and so any rate. Wait for a longer one, from the surer reading.
  if (now && before?.now && doubt + before.doubt > MOST_DOUBT * (time - before.time)) {
    if (doubt < before.doubt / 2) before = { time, doubt, now };
    return;
  }
  const restarted = now?.process_start_time_seconds !== before?.now?.process_start_time_seconds;
  const rise = (name) => {
    const difference = now && before?.now && !restarted ? (now[name] ?? 0) - (before.now[name] ?? 0) : NaN;
    return difference >= 0 ? difference : NaN;
  };
  const mean = (name) => rise(`${name}_sum`) / (rise(`${name}_count`) || NaN);
  const interval = { now: now ?? {}, rise, mean, seconds: time - before?.time };
  const values = Object.fromEntries(Object.entries(CHARTS).map(([id, chart]) => [id, chart.value(interval)]));
  history = [...history.filter((point) => point.time > time - WINDOW_SECONDS), { time: answered, values }];
  before = { time, doubt, now };
  Object.keys(CHARTS).forEach(draw);
}

/** Each metric's sum over its labels. */
function totals(text) {
  const sums = {};
  for (const [, name, value] of text.matchAll(/^(\w+)(?:\{[^\n]*\})? (\S+)$/gm)) {
    sums[name] = (sums[name] ?? 0) + Number(value);
  }
  return sums;
}

function draw(id) {
  const { format } = CHARTS[id];
  const latest = history.at(-1);
  byId(id).querySelector("output").value = Number.isFinite(latest?.values[id]) ? format(latest.values[id]) : "–";

  const { context, width, height } = surface(byId(id).querySelector("canvas"));
  const [top, floor] = [18, height - 2];
  const peak = Math.max(0, ...history.map((point) => point.values[id]).filter(Number.isFinite));
  stroke(context, [[0, floor], [width, floor]], "line", 1);
  Object.assign(context, { fillStyle: colour("muted"), textAlign: "right" });
  if (peak) context.fillText(`peak ${format(peak)}`, width, 10);

  const runs = [[]];
  for (const { time, values } of history) {
    const x = (width - 2) * (1 - (latest.time - time) / WINDOW_SECONDS);
    if (Number.isFinite(values[id])) runs.at(-1).push([x, floor - ((floor - top) * values[id]) / (peak || 1)]);
    else runs.push([]);
  }
  for (const run of runs.filter((points) => points.length)) {
    stroke(context, run, "accent", 1.75);
    context.lineTo(run.at(-1)[0], floor);
    context.lineTo(run[0][0], floor);
    Object.assign(context, { fillStyle: `${colour("accent")}22` }).fill();
  }
}

for (const id of Object.keys(CHARTS)) onLookChange(byId(id).querySelector("canvas"), () => draw(id));
