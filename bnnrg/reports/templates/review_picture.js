// The picture of one galaxy. bnnrg/labelling/views.py defines the fields of a view and its coordinates.

const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const PICTURE_SIZE = 1000;
const CLIP_SNR = 3;

const normaliseValue = (value, low, high) => (value - low) / (high - low);
// Each maps a signal-to-noise ratio to a position in the colour map, given the galaxy's peak.
const STRETCHES = {
  asinh: (snr, peak) => normaliseValue(Math.asinh(snr / 4), Math.asinh(-0.5), Math.asinh(peak / 4)),
  linear: (snr, peak) => normaliseValue(snr, -2, peak),
  "square root": (snr, peak) => (snr > CLIP_SNR ? Math.sqrt(snr / peak) : 0),
  faint: (snr) => normaliseValue(snr, -3, 10),
};

function setAttributes(id, attributes) {
  for (const [name, value] of Object.entries(attributes)) getElement(id).setAttribute(name, value);
}

async function decodePlanes(view) {
  const bytes = Uint8Array.from(atob(view.planes), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  return { codes: planes.subarray(0, planes.length / 2), mask: planes.subarray(planes.length / 2) };
}

function renderPixels(view, codes, stretch) {
  const [height, width] = view.shape;
  const [low, high] = view.code_range;
  const colours = Array.from({ length: data.blank_code }, (_, code) => {
    const snr = data.softening_snr * Math.sinh(low + ((high - low) * code) / (data.blank_code - 1));
    const level = Math.min(Math.max(stretch(snr, view.peak_snr), 0), 1);
    return data.colours[Math.round(level * (data.colours.length - 1))];
  });
  const image = new ImageData(width, height);
  codes.forEach((code, index) => code === data.blank_code || image.data.set(colours[code], 4 * index));
  const canvas = new OffscreenCanvas(width, height);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// Returns an SVG path, in pixels, along the edges between the pixels inside and outside the mask.
function traceOutline(mask, [height, width]) {
  const isInside = (row, column) => column >= 0 && column < width && mask[row * width + column] === 1;
  let path = "";
  for (let row = 0; row <= height; row++) {
    for (let column = 0; column <= width; column++) {
      if (isInside(row, column) !== isInside(row - 1, column)) path += `M${column} ${row}h1`;
      if (isInside(row, column) !== isInside(row, column - 1)) path += `M${column} ${row}v1`;
    }
  }
  return path;
}

function drawScale([major, minor, angle], scale) {
  const inset = 20 + (major * scale) / 2;
  const transform = `translate(${inset} ${PICTURE_SIZE - inset}) rotate(${-angle})`;
  setAttributes("beam", { rx: (minor * scale) / 2, ry: (major * scale) / 2, transform });
  const maxLength = PICTURE_SIZE / 3 / scale;
  const [unit, symbol] = maxLength >= 60 ? [60, " arcmin"] : [1, " arcsec"];
  const power = 10 ** Math.floor(Math.log10(maxLength / unit));
  const length = power * [5, 2, 1].find((factor) => factor * power * unit <= maxLength);
  setAttributes("scale-bar", { d: `M970 970h${-length * unit * scale}` });
  getElement("scale-text").textContent = Number(length.toPrecision(1)) + symbol;
}

let latestRequestId = 0;

async function drawPicture(galaxy, display) {
  const { view } = galaxy;
  const requestId = ++latestRequestId;
  const { codes, mask } = await decodePlanes(view);
  if (requestId !== latestRequestId) return;

  const scale = PICTURE_SIZE / view.field_widths[display.fieldIndex];
  const [x, y] = view.field_centre.map((offset) => PICTURE_SIZE / 2 - offset * scale);
  const context = getElement("image").getContext("2d");
  context.reset();
  context.imageSmoothingEnabled = false;
  context.setTransform(scale, 0, 0, scale, x, y);
  context.transform(...view.matrix);
  context.drawImage(renderPixels(view, codes, Object.values(STRETCHES)[display.stretchIndex]), 0, 0);

  const arm = 9 / scale;
  const crosses = galaxy.hosts.map(([x, y]) => `M${x - arm} ${y}h${2 * arm}M${x} ${y - arm}v${2 * arm}`);
  setAttributes("sky", {
    transform: `matrix(${[scale, 0, 0, scale, x, y]})`,
    visibility: display.hasOverlays ? "visible" : "hidden",
  });
  setAttributes("outline", { d: traceOutline(mask, view.shape), transform: `matrix(${view.matrix})` });
  setAttributes("hosts", { d: crosses.join("") });
  setAttributes("likely-host", { r: galaxy.position ? Math.max(galaxy.position_error ?? 0, 1.5 * arm) : 0 });
  drawScale(view.beam, scale);
  getElement("picture").dataset.galaxyId = galaxy.id;
}
