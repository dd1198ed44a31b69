// Small tools for the page and its canvases.

export const byId = (id) => document.getElementById(id);

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** A new element. Strings among its children become text, never markup. */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Sets text only if it differs, since a screen reader announces every change of a live region. */
export function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

export const whole = new Intl.NumberFormat("en").format;
export const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

export const sizeOf = (port) => port.shape.reduce((product, length) => product * length, 1);

export function asSteps(values, size) {
  return Array.from({ length: values.length / size }, (_, step) => values.slice(step * size, (step + 1) * size));
}

export const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Clears a canvas, and gives a context that draws sharply in CSS pixels. */
export function surface(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = `11px ${getComputedStyle(canvas).fontFamily}`;
  context.lineJoin = context.lineCap = "round";
  return { context, width, height };
}

/** A line through [x, y] points. A single point shows as a dot. */
export function stroke(context, points, colourName, lineWidth) {
  if (!points.length) return;
  context.beginPath();
  context.moveTo(points[0][0] - 0.01, points[0][1]);
  for (const [x, y] of points) context.lineTo(x, y);
  Object.assign(context, { strokeStyle: colour(colourName), lineWidth }).stroke();
}

export function onLookChange(canvas, redraw) {
  new ResizeObserver(redraw).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
}
