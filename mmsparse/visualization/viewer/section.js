// The cross-section: the points in an upright slab from A to B, seen from the side with A on the left.

const SECTION_COLOUR = "#58a6ff";
const PROFILE_POINTS = 8000; // a new slab is narrowed to about so many, as more hide each other
const MARGIN = { left: 64, right: 20, top: 14, bottom: 28 }; // pixels around the fitted profile

const profile = new Raster(element("profile-points"));
// `start` is A's x and y, and `along` the direction to B. `heights` spans the points inside.
// The profile has the distance and the height `middle` at its centre, and `scale` pixels to a unit.
let section = null;

function inSectionAxes([x, y, z]) {
  const [dx, dy, [ax, ay]] = [x - section.start[0], y - section.start[1], section.along];
  return [dx * ax + dy * ay, dy * ax - dx * ay, z]; // along, away from the viewer, up
}

const alongSection = (distance) => section.start.map((value, i) => value + distance * section.along[i]);

function openSection(from, to) {
  const length = Math.hypot(to[0] - from[0], to[1] - from[1]);
  if (!length) return;
  const along = [(to[0] - from[0]) / length, (to[1] - from[1]) / length];
  section = { start: from.slice(0, 2), along, length, heights: [from[2], from[2]] };
  section.width = length / 40;
  cutSection();
  const share = Math.min(PROFILE_POINTS / section.points.length, 1);
  element("width").value = section.width = Number((share * section.width).toPrecision(1));
  element("section").hidden = false;
  cutSection();
  fitProfile();
}

function closeSection() {
  section = null;
  element("section").hidden = true;
}

function moveSection(widths) {
  const [[x, y], [ax, ay], step] = [section.start, section.along, widths * section.width];
  section.start = [x - ay * step, y + ax * step];
  cutSection();
}

function cutSection() {
  const [xs, ys, zs] = shown.xyz;
  const { start: [x, y], along: [ax, ay], length, width } = section;
  const [points, distances, inside] = [[], [], new Uint8Array(xs.length)];
  for (let i = 0; i < xs.length; i++) {
    const dx = xs[i] - x, dy = ys[i] - y, distance = dx * ax + dy * ay;
    if (distance < 0 || distance > length || Math.abs(dy * ax - dx * ay) > width / 2) continue;
    points.push(i);
    distances.push(distance);
    inside[i] = 1;
  }
  Object.assign(section, { points, distances, inside });
  if (points.length) section.heights = spanOf(points.map((point) => zs[point]), 0);
  const [a, b] = [0, length].map((end) => alongSection(end).map((value) => value.toFixed(2)).join(", "));
  element("ends").textContent = `${spell(points.length)} points from A (${a}) to B (${b})`;
}

function fitProfile() {
  const [[width, height], [low, high]] = [sizeOf(element("profile")), section.heights];
  const stretch = Number(element("stretch").value);
  const across = Math.max(width - MARGIN.left - MARGIN.right, 1) / section.length;
  const scale = Math.min(across, Math.max(height - MARGIN.top - MARGIN.bottom, 1) / ((high - low) * stretch));
  Object.assign(section, { middle: [section.length / 2, (low + high) / 2], scale, fitted: scale, stretch });
}

function profileView() {
  const [width, height] = sizeOf(element("profile"));
  const centre = [(width + MARGIN.left - MARGIN.right) / 2, (height + MARGIN.top - MARGIN.bottom) / 2];
  const scales = [section.scale, -section.scale * section.stretch];
  const toPixels = (axis) => (value) => centre[axis] + (value - section.middle[axis]) * scales[axis];
  const valuesAt = (place) => place.map((pixels, axis) => section.middle[axis] + (pixels - centre[axis]) / scales[axis]);
  return { width, height, scales, x: toPixels(0), y: toPixels(1), valuesAt };
}

function panProfile(...pixels) {
  const { scales } = profileView();
  section.middle = section.middle.map((value, axis) => value - pixels[axis] / scales[axis]);
}

function zoomProfile(factor, place) {
  const before = profileView().valuesAt(place);
  section.scale = clamp(section.scale / factor, section.fitted / 10, section.fitted * 1e4);
  const after = profileView().valuesAt(place);
  section.middle = section.middle.map((value, axis) => value + before[axis] - after[axis]);
}

// Round values from `low` to `high`, at least `gap` apart, each with its text.
function ticksOf(low, high, gap) {
  const power = Math.floor(Math.log10(gap));
  const step = [1, 2, 5, 10].map((digit) => digit * 10 ** power).find((one) => one >= gap);
  const first = Math.ceil(low / step);
  const values = Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
  return values.map((value) => [value, value.toFixed(clamp(-Math.floor(Math.log10(step)), 0, 12))]);
}

function drawProfileGrid(view) {
  const pen = Object.assign(penOf(element("profile-grid")), { fillStyle: FAINT, strokeStyle: "#21262d" });
  const [left, bottom] = [MARGIN.left - 8, view.height - MARGIN.bottom + 8];
  const [low, high] = [view.valuesAt([left, bottom]), view.valuesAt([view.width, 6])];
  for (const [distance, text] of ticksOf(low[0], high[0], 60 / view.scales[0])) {
    pen.moveTo(view.x(distance), 0);
    pen.lineTo(view.x(distance), bottom);
    pen.fillText(text, view.x(distance), bottom + 14);
  }
  pen.textAlign = "right";
  for (const [z, text] of ticksOf(low[1], high[1], -28 / view.scales[1])) {
    pen.moveTo(left, view.y(z));
    pen.lineTo(view.width, view.y(z));
    pen.fillText(text, left - 6, view.y(z) + 4);
  }
  pen.stroke();
}

function drawProfile() {
  const [view, { colours }, zs] = [profileView(), colouring, shown.xyz[2]];
  drawProfileGrid(view);
  profile.clear(element("size").valueAsNumber + 1);
  section.points.forEach((point, i) => {
    if (colours[point]) profile.plot(point, view.x(section.distances[i]), view.y(zs[point]), 1);
  });
  profile.show(colours);
}

function drawProfileOverlay(marked) {
  const [view, pen] = [profileView(), penOf(element("profile-overlay"))];
  for (const { box, colour } of visibleBoxes(shown.frame)) {
    const corners = cornersOf(box).map(inSectionAxes);
    const [along, away, up] = [0, 1, 2].map((axis) => spanOf(corners.map((corner) => corner[axis]), 0));
    const isBeside = away[0] > section.width / 2 || away[1] < -section.width / 2;
    if (isBeside || along[1] < 0 || along[0] > section.length) continue;
    const [[left, right], [bottom, top]] = [along.map(view.x), up.map(view.y)];
    pen.beginPath();
    pen.rect(left, top, right - left, bottom - top);
    strokeWithRim(pen, colour, 1);
  }
  if (marked !== null && section.inside[marked]) {
    const [distance, , z] = inSectionAxes(positionOf(marked));
    drawRing(pen, [view.x(distance), view.y(z)]);
  }
  pen.font = "bold 13px system-ui, sans-serif";
  writeWithRim(pen, "A", view.x(0), 16, SECTION_COLOUR);
  writeWithRim(pen, "B", view.x(section.length), 16, SECTION_COLOUR);
}

// The slab, in the 3-D view.
function drawSectionOutline(pen, view) {
  const { length, width, along, heights: [low, high] } = section;
  const box = [...alongSection(length / 2), low, length, width, high - low, Math.atan2(along[1], along[0])];
  pen.beginPath();
  traceLines(pen, view, cornersOf(box), EDGES);
  strokeWithRim(pen, SECTION_COLOUR, 1);
  pen.font = "bold 13px system-ui, sans-serif";
  for (const [letter, distance] of [["A", 0], ["B", length]]) {
    const end = view.seen([...alongSection(distance), high]);
    const [x, y] = view.onScreen(end);
    if (end[2] > view.near) writeWithRim(pen, letter, x, y - 10, SECTION_COLOUR);
  }
}
