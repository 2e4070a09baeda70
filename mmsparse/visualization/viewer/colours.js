// The colour of each point, and of each track.

const RAMP = [[47, 79, 160], [63, 169, 217], [94, 214, 160], [240, 226, 96], [255, 140, 80]];
const GREYS = [[70, 82, 100], [150, 160, 175], [235, 240, 245]];
const RGB = ["red", "green", "blue"];
const SCALE_FRAMES = 8; // that set a scale for all, so that colours hold still in playing

const pixel = (red, green, blue) => (255 << 24) | (blue << 16) | (green << 8) | red;
const pixelOfHex = (hex) => pixel(...[1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16)));
const dimmed = (colour) => (255 << 24) | ((colour >> 1) & 0x7f7f7f);
const PLAIN = pixel(200, 215, 230);

function rampPixel(ramp, level) {
  const position = (level / 256) * (ramp.length - 1);
  const [from, to] = ramp.slice(Math.floor(position));
  return pixel(...from.map((part, i) => part + (to[i] - part) * (position % 1)));
}

// Steps of the golden angle keep ids that are close far apart in hue.
const trackColour = (id) => `hsl(${((id % 100003) * 137.508) % 360} 95% ${[62, 80, 57, 72][id % 4]}%)`;

// The values of one column in frames spread over the page. `columnOf` may find none in a frame.
function sampleOfPage(columnOf) {
  const having = frames.filter((frame) => frame.count && columnOf(frame));
  const spread = having.filter((_, index) => index % Math.ceil(having.length / SCALE_FRAMES) === 0);
  return spread.flatMap((frame) => [...sampleOf(frame, columnOf(frame))]);
}

// The legend's entry for each point's class, as a table and an index into it for each point.
function classesOf(legend) {
  const own = named(shown.frame.labellings, legend?.name);
  const table = own?.classes.map((kind) => named(legend.classes, kind.name));
  return own && { table, labels: numbersOf(own.labels, shown.frame.count) };
}

// A mode has a name, and fills in the colours of the frame on show.

function classMode(legend) {
  const paint = (colours) => {
    const { table, labels } = classesOf(legend) ?? {};
    const pixels = table?.map((kind) => pixelOfHex(kind.colour));
    for (let i = 0; labels && i < colours.length; i++) colours[i] = pixels[labels[i]];
  };
  return { name: legend.name, legend, paint };
}

function scaleMode(name, columnOf, ramp = RAMP) {
  const pixels = Array.from({ length: 256 }, (_, level) => rampPixel(ramp, level));
  const sample = sampleOfPage(columnOf);
  const scale = [spanOf(sample, 0.02), spanOf(sample, 0)].find(([low, high]) => low < high);
  const paint = (colours) => {
    if (!columnOf(shown.frame)) return;
    const [values, [low, high]] = [numbersOf(columnOf(shown.frame), colours.length), scale];
    for (let i = 0; i < colours.length; i++) {
      colours[i] = pixels[Math.round(255 * clamp((values[i] - low) / (high - low), 0, 1))] ?? PLAIN;
    }
  };
  return scale && { name, scale, ramp, paint };
}

const numericField = (name) => (frame) => frame.fields.find((one) => one.name === name && one.type !== "text");

function rgbMode() {
  const samples = RGB.map((name) => sampleOfPage(numericField(name)));
  const [low, high] = spanOf(samples.flat(), 0);
  const full = [1, 255, 65535].find((top) => high <= top) ?? high;
  const paint = (colours) => {
    const columns = RGB.map((name) => numericField(name)(shown.frame));
    if (!columns.every(Boolean)) return;
    const levels = (column) => new Uint8ClampedArray(numbersOf(column, colours.length).map((v) => (v * 255) / full));
    const [red, green, blue] = columns.map(levels);
    for (let i = 0; i < colours.length; i++) colours[i] = pixel(red[i], green[i], blue[i]);
  };
  return samples.every((sample) => sample.length) && low < high && { name: "rgb", paint };
}

function colourModes() {
  const rgb = rgbMode();
  const fields = [...new Set(frames.flatMap((frame) => frame.fields.map((column) => column.name)))];
  return [
    ...page.legends.map(classMode),
    hasTracks && scaleMode("height in grey", (frame) => frame.xyz[2], GREYS), // leaves colour to the tracks
    rgb,
    scaleMode("height", (frame) => frame.xyz[2]),
    ...fields.filter((name) => !(rgb && RGB.includes(name))).map((name) => scaleMode(name, numericField(name))),
    { name: "plain", paint() {} },
  ].filter(Boolean);
}

// The legend on show hides its classes in any mode. A colour of 0 hides a point.
const colouring = { mode: null, legend: page.legends[0], colours: new Uint32Array() };

function paintPoints() {
  const colours = (colouring.colours = new Uint32Array(shown.frame.count).fill(PLAIN));
  colouring.mode.paint(colours);
  if (!colouring.legend?.classes.some((kind) => kind.hidden)) return;
  const { table, labels } = classesOf(colouring.legend) ?? {};
  for (let i = 0; labels && i < colours.length; i++) if (table[labels[i]].hidden) colours[i] = 0;
}
