// What the mouse, the keys and fingers do. The page starts at the end of this file.

const CLICK_REACH = 4; // pixels; a press that moves farther is a drag
const ARROWS = { ArrowLeft: [-20, 0], ArrowRight: [20, 0], ArrowUp: [0, -20], ArrowDown: [0, 20] };
const USUAL_HINT = "Drag to orbit \u00b7 right-drag or Shift-drag to pan \u00b7 scroll to zoom \u00b7 double-click to centre";
const CUTTING_HINT = "Drag a line across the cloud \u00b7 Esc cancels";

const placeOf = (event) => [event.offsetX, event.offsetY];
const gapOf = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);

// What the 3-D view and the profile share. `drag` gets its step, its start and where it is.
function listen(canvas, raster, { drag, release, pan, zoom }) {
  const pointers = new Map(); // for each that is down, where it was pressed and where it is
  const point = (event, held) => {
    readOut(raster.pointAt(placeOf(event)), held);
    drawOverlays();
  };
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, { start: placeOf(event), place: placeOf(event), dragged: false });
  };
  canvas.onpointermove = (event) => {
    const pointer = pointers.get(event.pointerId);
    if (!pointer) {
      if (!readout.held) point(event, false);
      return;
    }
    const [before, now] = [pointer.place, placeOf(event)];
    if (!(pointer.dragged ||= gapOf(pointer.start, now) > CLICK_REACH)) return;
    const [dx, dy] = [now[0] - before[0], now[1] - before[1]];
    const other = [...pointers.values()].find((one) => one !== pointer)?.place;
    if (other) {
      pan(dx / 2, dy / 2);
      zoom((gapOf(before, other) || 1) / (gapOf(now, other) || 1), other);
    } else if (event.shiftKey || event.buttons & 6) {
      pan(dx, dy);
    } else {
      drag(dx, dy, pointer.start, now);
    }
    pointer.place = now;
    redraw(true);
  };
  canvas.onpointerup = (event) => {
    const pointer = pointers.get(event.pointerId);
    pointers.delete(event.pointerId);
    if (pointer?.dragged) release?.();
    else if (pointer) point(event, true);
  };
  canvas.onpointercancel = (event) => pointers.delete(event.pointerId);
  canvas.onpointerleave = () => {
    if (!readout.held) readOut(null);
    drawOverlays();
  };
  const onWheel = (event) => {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    zoom(Math.exp(clamp(pixels, -400, 400) / 500), placeOf(event));
    redraw(true);
  };
  canvas.addEventListener("wheel", onWheel, { passive: false });
}

const isCutting = () => element("overlay").classList.contains("cutting");

function setCutting(cutting) {
  sketch = null;
  element("overlay").classList.toggle("cutting", cutting);
  element("cut").setAttribute("aria-pressed", cutting);
  element("hint").textContent = cutting ? CUTTING_HINT : USUAL_HINT;
}

// An end is at the point under it. Off the cloud, it is at the level of the other end.
function finishCutting() {
  if (!sketch) return;
  const onPoints = sketch.map((place) => cloud.pointAt(place)).map((point) => point !== null && positionOf(point));
  const level = (onPoints.find(Boolean) ?? camera.target)[2];
  openSection(...sketch.map((place, end) => positionAtLevel(place, (onPoints[end] || [0, 0, level])[2])));
  setCutting(false);
  redraw();
}

function listenToView(canvas) {
  const drag = (dx, dy, ...line) => (isCutting() ? (sketch = line) : orbit(dx, dy));
  listen(canvas, cloud, { drag, release: finishCutting, pan, zoom });
  canvas.ondblclick = (event) => {
    const point = cloud.pointAt(placeOf(event));
    if (point !== null) centreOn(positionOf(point));
    readOut(null);
    redraw();
  };
  canvas.onkeydown = (event) => {
    if (ARROWS[event.key]) (event.shiftKey ? pan : orbit)(...ARROWS[event.key]);
    else if (["+", "=", "-"].includes(event.key)) zoom(event.key === "-" ? 1.2 : 1 / 1.2);
    else return;
    redraw(true);
  };
}

function listenToSection(canvas) {
  const drawing = (change) => () => {
    change();
    redraw();
  };
  listen(canvas, profile, { drag: (dx, dy) => panProfile(dx, dy), pan: panProfile, zoom: zoomProfile });
  canvas.ondblclick = element("stretch").onchange = drawing(fitProfile);
  element("cut").onclick = () => setCutting(!isCutting());
  element("nearer").onclick = drawing(() => moveSection(-1));
  element("farther").onclick = drawing(() => moveSection(1));
  element("close").onclick = drawing(closeSection);
  element("width").oninput = drawing(() => {
    if (element("width").valueAsNumber > 0) section.width = element("width").valueAsNumber;
    cutSection();
  });
}

addEventListener("resize", () => redraw());
addEventListener("keydown", ({ key }) => {
  if (key !== "Escape") return;
  setCutting(false);
  readOut(null);
  drawOverlays();
});
listenToView(element("overlay"));
listenToSection(element("profile-overlay"));
setCutting(false);
buildPanel();
buildPlayer();
showFrame(0);
