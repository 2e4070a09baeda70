// Points are drawn into a depth buffer in JavaScript, so the page also works where there is no
// WebGL, as on many servers and remote desktops. Names reach the page as text nodes only.
"use strict";

const element = (id) => document.getElementById(id);
const scene = JSON.parse(element("data").textContent);

const POINTS_WHILE_MOVING = 300000; // they come in random order, so the first few are a sample
const MAX_CAPTIONS = 150;
const FOCAL = 1.3; // in lengths of the window's shorter side
const RAMP = [[47, 79, 160], [63, 169, 217], [94, 214, 160], [240, 226, 96], [255, 140, 80]];
// Corners 0 to 3 are the bottom, from the front left. The last two edges cross out the front.
const CORNERS = [[1, 1], [-1, 1], [-1, -1], [1, -1]];
const EDGES = [
  [0, 1], [1, 2], [2, 3], [3, 0], [4, 5], [5, 6], [6, 7], [7, 4],
  [0, 4], [1, 5], [2, 6], [3, 7], [0, 7], [3, 4],
];

function unpack(text, Type) {
  const raw = atob(text);
  const bytes = new Uint8Array(raw.length);
  for (let i = 0; i < raw.length; i++) bytes[i] = raw.charCodeAt(i);
  return new Type(bytes.buffer);
}

const xyz = unpack(scene.xyz, Float32Array);
const count = xyz.length / 3;
const labels = scene.labels && unpack(scene.labels, Uint16Array);
const colours = new Uint32Array(count); // 0 hides a point
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];

// Colours

const pixel = (red, green, blue) => (255 << 24) | (blue << 16) | (green << 8) | red;
const pixelOfHex = (hex) => pixel(...[1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16)));

function rampPixel(level) {
  const position = (level / 256) * (RAMP.length - 1);
  const [from, to] = RAMP.slice(Math.floor(position));
  return pixel(...from.map((part, i) => part + (to[i] - part) * (position % 1)));
}

function paint() {
  const mode = element("mode").value;
  const scale = scene.scales[mode];
  if (scale) {
    const table = Array.from({ length: 256 }, (_, level) => rampPixel(level));
    const levels = unpack(scale.levels, Uint8Array);
    for (let i = 0; i < count; i++) colours[i] = table[levels[i]];
    const digits = clamp(2 - Math.floor(Math.log10(scale.high - scale.low)), 0, 6);
    for (const end of ["low", "high"]) element(end).textContent = scale[end].toFixed(digits);
  } else if (mode === "class") {
    const table = scene.classes.map((kind) => pixelOfHex(kind.colour));
    for (let i = 0; i < count; i++) colours[i] = table[labels[i]];
  } else if (mode === "rgb") {
    const rgb = unpack(scene.rgb, Uint8Array);
    for (let i = 0; i < count; i++) colours[i] = pixel(rgb[3 * i], rgb[3 * i + 1], rgb[3 * i + 2]);
  } else {
    colours.fill(pixel(200, 215, 230));
  }
  if (labels) for (let i = 0; i < count; i++) if (scene.classes[labels[i]].hidden) colours[i] = 0;
  element("scale").hidden = !scale;
  redraw();
}

// The camera

let camera;

function resetCamera(pitch) {
  camera = { target: [0, 0, 0], turn: 0, pitch, distance: 2.5 * scene.radius };
  redraw();
}

function cameraAxes() {
  const [sin, cos] = [Math.sin(camera.turn), Math.cos(camera.turn)];
  const [rise, run] = [Math.sin(camera.pitch), Math.cos(camera.pitch)];
  const forward = [-sin * run, cos * run, -rise];
  const eye = camera.target.map((value, i) => value - forward[i] * camera.distance);
  const focal = FOCAL * Math.min(innerWidth, innerHeight);
  const near = camera.distance / 100;
  return { right: [cos, sin, 0], up: [-sin * rise, cos * rise, run], forward, eye, focal, near };
}

function orbit(dx, dy) {
  camera.turn -= dx / 200;
  camera.pitch = clamp(camera.pitch + dy / 200, -Math.PI / 2, Math.PI / 2);
}

function pan(dx, dy) {
  const { right, up, focal } = cameraAxes();
  const step = camera.distance / focal;
  camera.target = camera.target.map((value, i) => value + (dy * up[i] - dx * right[i]) * step);
}

// What is under (x, y) stays there.
function zoom(factor, x = innerWidth / 2, y = innerHeight / 2) {
  const distance = clamp(camera.distance * factor, scene.radius / 1e4, scene.radius * 100);
  const moved = distance / camera.distance - 1;
  pan((x - innerWidth / 2) * moved, (y - innerHeight / 2) * moved);
  camera.distance = distance;
}

function centreOn(x, y) {
  const { right, up, forward, eye, focal } = cameraAxes();
  let best = { gap: Infinity };
  for (let row = Math.max(y - 12, 0); row < Math.min(y + 12, image.height); row++) {
    for (let column = Math.max(x - 12, 0); column < Math.min(x + 12, image.width); column++) {
      const gap = Math.hypot(column - x, row - y);
      const inverse = nearness[row * image.width + column];
      if (inverse && gap < best.gap) best = { gap, row, column, depth: 1 / inverse };
    }
  }
  if (!best.depth) return;
  const across = (best.column - image.width / 2) / focal;
  const above = (image.height / 2 - best.row) / focal;
  const ray = forward.map((value, i) => value + across * right[i] + above * up[i]);
  camera.target = eye.map((value, i) => value + ray[i] * best.depth);
  camera.distance = best.depth / 2;
}

// Drawing

let image, nearness; // nearness is 1 / depth at each pixel, or 0 where there is no point

function drawPoints(view, drawn) {
  const [width, height] = [Math.max(innerWidth, 1), Math.max(innerHeight, 1)];
  const canvas = element("points");
  if (image?.width !== width || image.height !== height) {
    Object.assign(canvas, { width, height });
    image = new ImageData(width, height);
    nearness = new Float32Array(width * height);
  }
  const pixels = new Uint32Array(image.data.buffer).fill(0);
  const depths = nearness.fill(0);
  const size = Number(element("size").value);
  const { focal, near } = view;
  const [rx, ry] = view.right, [ux, uy, uz] = view.up, [fx, fy, fz] = view.forward;
  const [ex, ey, ez] = view.eye;
  for (let i = 0; i < drawn; i++) {
    const x = xyz[3 * i] - ex, y = xyz[3 * i + 1] - ey, z = xyz[3 * i + 2] - ez;
    const depth = x * fx + y * fy + z * fz;
    if (depth < near || !colours[i]) continue;
    const inverse = 1 / depth;
    const left = (width - size) / 2 + (x * rx + y * ry) * focal * inverse;
    const top = (height - size) / 2 - (x * ux + y * uy + z * uz) * focal * inverse;
    if (!(left >= 0 && top >= 0 && left <= width - size && top <= height - size)) continue;
    const first = (top | 0) * width + (left | 0);
    for (let row = first; row < first + size * width; row += width) {
      for (let at = row; at < row + size; at++) {
        if (inverse > depths[at]) {
          depths[at] = inverse;
          pixels[at] = colours[i];
        }
      }
    }
  }
  if (element("shade").checked) shade(image.data, depths, width, size);
  canvas.getContext("2d").putImageData(image, 0, 0);
}

// A pixel darkens with how far it lies behind its neighbours, which shows shape without normals.
function shade(bytes, depths, width, reach) {
  const step = reach * width;
  for (let at = step; at < depths.length - step; at++) {
    const own = depths[at];
    if (!own) continue;
    const behind =
      Math.max(depths[at - reach] - own, 0) + Math.max(depths[at + reach] - own, 0) +
      Math.max(depths[at - step] - own, 0) + Math.max(depths[at + step] - own, 0);
    bytes[4 * at + 3] = 125 + 130 / (1 + (40 * behind) / own);
  }
}

function boxCorners([x, y, z, length, width, height, yaw]) {
  const [sin, cos] = [Math.sin(yaw), Math.cos(yaw)];
  return [z, z + height].flatMap((level) =>
    CORNERS.map(([front, left]) => {
      const [along, across] = [(front * length) / 2, (left * width) / 2];
      return [x + along * cos - across * sin, y + along * sin + across * cos, level];
    }),
  );
}

function drawBoxes(view) {
  const canvas = element("overlay");
  const [width, height] = [innerWidth, innerHeight].map((side) => Math.round(side * devicePixelRatio));
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = canvas.getContext("2d");
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, width / 2, height / 2);
  context.clearRect(-innerWidth, -innerHeight, 2 * innerWidth, 2 * innerHeight);
  Object.assign(context, { lineJoin: "round", font: "11px system-ui, sans-serif", textAlign: "center" });
  const inView = (point) => {
    const offset = point.map((value, i) => value - view.eye[i]);
    return [dot(offset, view.right), -dot(offset, view.up), dot(offset, view.forward)];
  };
  const onScreen = ([x, y, depth]) => [(x * view.focal) / depth, (y * view.focal) / depth];
  // The end of an edge that is behind the camera moves up to the near plane.
  const clipped = (end, other) => {
    const share = end[2] < view.near ? (view.near - end[2]) / (other[2] - end[2]) : 0;
    return onScreen(end.map((value, i) => value + (other[i] - value) * share));
  };
  let captions = 0;
  for (const group of scene.groups.filter((group) => !group.hidden)) {
    // A dark rim sets lines and letters off from points of the same colour.
    Object.assign(context, { strokeStyle: "#0d1117c0", lineWidth: 3, fillStyle: group.colour });
    context.beginPath();
    group.boxes.forEach((box, index) => {
      const score = group.scores?.[index];
      const least = Number(element("score").value);
      if (least > 0 && score < least) return;
      const corners = boxCorners(box).map(inView);
      for (const [a, b] of EDGES.map((edge) => edge.map((corner) => corners[corner]))) {
        if (a[2] < view.near && b[2] < view.near) continue;
        context.moveTo(...clipped(a, b));
        context.lineTo(...clipped(b, a));
      }
      if (!group.captioned || corners.some((corner) => corner[2] < view.near)) return;
      const [xs, ys] = [0, 1].map((axis) => corners.map((corner) => onScreen(corner)[axis]));
      const [left, right, top] = [Math.min(...xs), Math.max(...xs), Math.min(...ys)];
      const legible = Math.max(right - left, Math.max(...ys) - top) > 28;
      if (legible && Math.abs(left) < innerWidth && captions++ < MAX_CAPTIONS) {
        const caption = score === undefined ? group.name : `${group.name} ${score.toFixed(2)}`;
        context.strokeText(caption, (left + right) / 2, top - 5, 200);
        context.fillText(caption, (left + right) / 2, top - 5, 200);
      }
    });
    context.stroke();
    Object.assign(context, { strokeStyle: group.colour, lineWidth: 1.3 });
    context.stroke();
  }
}

let frame, settling;

function redraw(moving = false) {
  cancelAnimationFrame(frame);
  clearTimeout(settling);
  delete document.body.dataset.drawn;
  const drawn = moving ? Math.min(count, POINTS_WHILE_MOVING) : count;
  frame = requestAnimationFrame(() => {
    const view = cameraAxes();
    drawPoints(view, drawn);
    drawBoxes(view);
    const centre = camera.target.map((value, i) => (value + scene.origin[i]).toFixed(2));
    element("centre").textContent = `centre ${centre.join(", ")}`;
    if (drawn < count) settling = setTimeout(redraw, 200);
    else document.body.dataset.drawn = drawn;
  });
}

// Controls

function addLegendRow(list, item, number, onChange) {
  const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const box = make("input", { type: "checkbox", checked: true });
  box.style.accentColor = item.colour;
  box.onchange = () => {
    item.hidden = !box.checked;
    onChange();
  };
  const name = make("span", { className: "name", textContent: item.name });
  const amount = make("span", { className: "faint", textContent: number });
  element(list).appendChild(make("label")).append(box, name, amount);
}

function buildPanel() {
  const spell = (number) => number.toLocaleString("en");
  document.title = element("title").textContent = scene.title || "Point cloud";
  const share = count < scene.total ? `${spell(count)} of ` : "";
  element("count").textContent = `${share}${spell(scene.total)} points`;
  const modes = [labels && "class", scene.rgb && "rgb", ...Object.keys(scene.scales), "plain"];
  for (const mode of modes.filter(Boolean)) element("mode").add(new Option(mode, mode));
  element("ramp").style.background = `linear-gradient(90deg, ${RAMP.map((c) => `rgb(${c})`)})`;
  element("size").value = count < 2000 ? 5 : count < 20000 ? 3 : 2;
  for (const kind of scene.classes) addLegendRow("classes", kind, spell(kind.points), paint);
  const scored = scene.groups.some((group) => group.scores);
  for (const group of scene.groups) {
    const boxes = `${spell(group.boxes.length)} ${group.boxes.length === 1 ? "box" : "boxes"}`;
    addLegendRow("boxes", group, boxes, redraw);
    group.captioned = Boolean(group.scores) === scored;
  }
  element("score").parentElement.hidden = !scored;
  element("mode").onchange = paint;
  element("size").oninput = element("shade").onchange = window.onresize = () => redraw();
  element("score").oninput = ({ target }) => {
    element("least").textContent = `\u2265 ${Number(target.value).toFixed(2)}`;
    redraw(true);
  };
  element("reset").onclick = () => resetCamera(0.7);
  element("top").onclick = () => resetCamera(Math.PI / 2);
}

function listen(canvas) {
  const pointers = new Map();
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, [event.clientX, event.clientY]);
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => pointers.delete(event.pointerId);
  canvas.onpointermove = (event) => {
    const before = pointers.get(event.pointerId);
    if (!before) return;
    const now = [event.clientX, event.clientY];
    const [dx, dy] = [now[0] - before[0], now[1] - before[1]];
    const other = [...pointers].find(([id]) => id !== event.pointerId)?.[1];
    if (other) {
      const gap = ([x, y]) => Math.hypot(x - other[0], y - other[1]) || 1;
      pan(dx / 2, dy / 2);
      zoom(gap(before) / gap(now));
    } else if (event.shiftKey || event.buttons & 6) {
      pan(dx, dy);
    } else {
      orbit(dx, dy);
    }
    pointers.set(event.pointerId, now);
    redraw(true);
  };
  canvas.ondblclick = (event) => {
    centreOn(Math.round(event.clientX), Math.round(event.clientY));
    redraw();
  };
  const onWheel = (event) => {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    zoom(Math.exp(clamp(pixels, -400, 400) / 500), event.clientX, event.clientY);
    redraw(true);
  };
  canvas.addEventListener("wheel", onWheel, { passive: false });
  canvas.onkeydown = (event) => {
    const arrows = { ArrowLeft: [-20, 0], ArrowRight: [20, 0], ArrowUp: [0, -20], ArrowDown: [0, 20] };
    if (arrows[event.key]) (event.shiftKey ? pan : orbit)(...arrows[event.key]);
    else if (["+", "=", "-"].includes(event.key)) zoom(event.key === "-" ? 1.2 : 1 / 1.2);
    else return;
    redraw(true);
  };
}

buildPanel();
listen(element("overlay"));
resetCamera(0.7);
paint();
