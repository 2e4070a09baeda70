// Boxes, their tracks and the model's range, as lines in the 3-D view.

const MAX_CAPTIONS = 150;
const LEGIBLE = 28; // pixels that a box must span to have a whole caption
const TRAIL_FRAMES = 10;
// Corners 0 to 3 are the bottom, from the front left, and 4 to 7 the top.
const CORNERS = [[1, 1], [-1, 1], [-1, -1], [1, -1]];
const EDGES = [[0, 1], [1, 2], [2, 3], [3, 0], [4, 5], [5, 6], [6, 7], [7, 4], [0, 4], [1, 5], [2, 6], [3, 7]];
const FRONT_CROSS = [[0, 7], [3, 4]];

const allGroups = frames.flatMap((frame) => frame.groups);
const hasScores = allGroups.some((group) => group.scores);
const isCaptioned = (group) => Boolean(group.scores) === hasScores; // true boxes are not, beside detections
const hasTracks = allGroups.some((group) => group.ids && isCaptioned(group));
// What the legend lists and hides.
const boxKinds = [...new Map(allGroups.map(({ name, colour }) => [name, { name, colour }])).values()];
const rangeKind = { name: "model's range", colour: "#8fb3d9" };
const trailKind = { name: "trails", colour: FAINT };
const velocityKind = { name: "velocity, over 1 s", colour: FAINT };

function cornersOf([x, y, z, length, width, height, yaw]) {
  const [sin, cos] = [Math.sin(yaw), Math.cos(yaw)];
  return [z, z + height].flatMap((level) =>
    CORNERS.map(([front, left]) => {
      const [along, across] = [(front * length) / 2, (left * width) / 2];
      return [x + along * cos - across * sin, y + along * sin + across * cos, level];
    }),
  );
}

// Those of a frame that neither the legend nor the least score hides.
function visibleBoxes(frame) {
  const least = Number(element("score").value);
  const byTrack = element("box-mode").value === "track";
  const groups = frame.groups.filter((group) => !named(boxKinds, group.name).hidden);
  const boxes = groups.flatMap((group) =>
    group.boxes.map((box, index) => {
      const captioned = isCaptioned(group);
      const id = captioned && group.ids?.[index] >= 0 ? group.ids[index] : null;
      const colour = byTrack && id !== null ? trackColour(id) : group.colour;
      const [score, velocity] = [group.scores?.[index], group.velocities?.[index]];
      return { box, name: group.name, captioned, id, colour, score, velocity };
    }),
  );
  return boxes.filter(({ score }) => !(least > 0 && score < least));
}

// Adds to the pen's path. The end of a line that is behind the camera moves up to the near plane.
function traceLines(pen, view, positions, pairs) {
  const ends = positions.map(view.seen);
  const clipped = (end, other) => {
    const share = end[2] < view.near ? (view.near - end[2]) / (other[2] - end[2]) : 0;
    return view.onScreen(end.map((value, i) => value + (other[i] - value) * share));
  };
  for (const [a, b] of pairs.map((pair) => pair.map((index) => ends[index]))) {
    if (a[2] < view.near && b[2] < view.near) continue;
    pen.moveTo(...clipped(a, b));
    pen.lineTo(...clipped(b, a));
  }
}

function drawRange(pen, view, [x0, y0, z0, x1, y1, z1]) {
  const corners = cornersOf([(x0 + x1) / 2, (y0 + y1) / 2, z0, x1 - x0, y1 - y0, z1 - z0, 0]);
  pen.beginPath();
  pen.setLineDash([6, 5]);
  traceLines(pen, view, corners, EDGES);
  Object.assign(pen, { strokeStyle: rangeKind.colour, lineWidth: 1 }).stroke();
  pen.setLineDash([]);
}

// Where each track was in the frames before, in those frames' own coordinates.
function drawTrails(pen, view, boxes) {
  const trails = new Map(boxes.filter(({ id }) => id !== null).map((one) => [one.id, [one]]));
  for (const frame of frames.slice(Math.max(shown.index - TRAIL_FRAMES, 0), shown.index).reverse()) {
    for (const one of visibleBoxes(frame)) trails.get(one.id)?.push(one);
  }
  pen.setLineDash([2, 3]);
  for (const trail of trails.values()) {
    pen.beginPath();
    traceLines(pen, view, trail.map(({ box }) => box.slice(0, 3)), trail.slice(1).map((_, i) => [i, i + 1]));
    Object.assign(pen, { strokeStyle: trail[0].colour, lineWidth: 1.3 }).stroke();
  }
  pen.setLineDash([]);
}

// An arrow on the box's top.
function traceVelocity(pen, view, box, [vx, vy]) {
  const head = Math.min(0.3, box[4] / 3 / Math.hypot(vx, vy));
  const at = (along, across) => [box[0] + along * vx - across * vy, box[1] + along * vy + across * vx, box[2] + box[5]];
  const positions = [at(1, 0), at(0, 0), at(1 - head, head / 2), at(1 - head, -head / 2)];
  traceLines(pen, view, positions, [[0, 1], [0, 2], [0, 3]]);
}

// Returns whether it wrote one. A small box shows its track's id alone.
function drawCaption(pen, view, { box, name, id, score, colour }) {
  const corners = cornersOf(box).map(view.seen);
  if (corners.some((corner) => corner[2] < view.near)) return false;
  const [xs, ys] = [0, 1].map((axis) => corners.map((corner) => view.onScreen(corner)[axis]));
  const [left, right, top] = [Math.min(...xs), Math.max(...xs), Math.min(...ys)];
  const track = id !== null && `#${id < 1e9 ? id : `\u2026${String(id).slice(-4)}`}`;
  const isLarge = Math.max(right - left, Math.max(...ys) - top) > LEGIBLE * (track ? 2 : 1);
  const text = (isLarge ? [name, track, score?.toFixed(2)] : [track]).filter(Boolean).join(" ");
  if (!text || right < 0 || left > view.width) return false;
  writeWithRim(pen, text, (left + right) / 2, top - 5, colour);
  return true;
}

function drawBoxes(pen, view) {
  const boxes = visibleBoxes(shown.frame);
  if (shown.frame.range && !rangeKind.hidden) drawRange(pen, view, shown.frame.range);
  if (hasTracks && !trailKind.hidden) drawTrails(pen, view, boxes);
  for (const { box, colour, velocity, captioned } of boxes) {
    pen.beginPath();
    traceLines(pen, view, cornersOf(box), [...EDGES, ...FRONT_CROSS]);
    if (velocity && !velocityKind.hidden) traceVelocity(pen, view, box, velocity);
    strokeWithRim(pen, colour, captioned ? 1.5 : 0.8);
  }
  let captions = 0;
  for (const one of boxes) if (one.captioned && captions < MAX_CAPTIONS) captions += drawCaption(pen, view, one);
}
