// Putting the frame on show on the screen.

const POINTS_WHILE_MOVING = 300000;
const SETTLING = 200; // milliseconds of rest, after which all points are drawn

const cloud = new Raster(element("points"));
let sketch = null; // the two places of a cross-section's line, while it is dragged

function drawCloud(view, count) {
  const [[xs, ys, zs], { colours }] = [shown.xyz, colouring];
  const { focal, near, width, height } = view;
  const [[rx, ry], [ux, uy, uz], [fx, fy, fz], [ex, ey, ez]] = [view.right, view.up, view.forward, view.eye];
  cloud.clear(element("size").valueAsNumber);
  for (let i = 0; i < count; i++) {
    const x = xs[i] - ex, y = ys[i] - ey, z = zs[i] - ez;
    const depth = x * fx + y * fy + z * fz;
    if (depth < near || !colours[i]) continue;
    const scale = focal / depth;
    cloud.plot(i, width / 2 + (x * rx + y * ry) * scale, height / 2 - (x * ux + y * uy + z * uz) * scale, scale);
  }
  cloud.show(colours, { shaded: element("shade").checked, bright: section?.inside });
}

// All but the points, so it is quick.
function drawOverlays() {
  const [view, pen] = [cameraView(), penOf(element("overlay"))];
  drawBoxes(pen, view);
  if (section) {
    drawSectionOutline(pen, view);
    drawProfileOverlay(readout.point);
  }
  if (sketch) {
    pen.beginPath();
    for (const place of sketch) pen.lineTo(...place);
    strokeWithRim(pen, SECTION_COLOUR, 2);
  }
  const marked = readout.point !== null && view.seen(positionOf(readout.point));
  if (marked && marked[2] > view.near) drawRing(pen, view.onScreen(marked));
}

let request, settling;

// The body's `data-drawn` says that the picture is complete.
function redraw(moving = false) {
  cancelAnimationFrame(request);
  clearTimeout(settling);
  delete document.body.dataset.drawn;
  request = requestAnimationFrame(() => {
    const count = Math.min(shown.frame.count, moving ? POINTS_WHILE_MOVING : Infinity);
    drawCloud(cameraView(), count);
    if (section) drawProfile();
    drawOverlays();
    element("centre").textContent = `centre ${camera.target.map((value) => value.toFixed(2)).join(", ")}`;
    if (count < shown.frame.count) settling = setTimeout(redraw, SETTLING);
    else document.body.dataset.drawn = count;
  });
}
