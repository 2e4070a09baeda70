// The camera of the 3-D view. Places on the screen are in pixels from the view's top left.

const FOCAL = 1.3; // in lengths of the view's shorter side
const OBLIQUE = 0.7, FROM_ABOVE = Math.PI / 2;

const camera = { home: null, target: null, turn: 0, pitch: OBLIQUE, distance: 1 };

function resetCamera(pitch) {
  const home = extentOf(shown.frame);
  Object.assign(camera, { home, target: home.centre, turn: 0, pitch, distance: 2.5 * home.radius });
}

// The scans of one sensor share a view. A tile that lies elsewhere gets its own.
function followFrame() {
  const { centre, radius } = extentOf(shown.frame);
  const gap = Math.hypot(...centre.map((value, axis) => value - camera.home.centre[axis]));
  const isElsewhere = gap > Math.max(radius, camera.home.radius) || radius > 10 * camera.home.radius;
  if (shown.frame.count && isElsewhere) resetCamera(camera.pitch);
}

function cameraView() {
  const [width, height] = sizeOf(element("view"));
  const [sin, cos] = [Math.sin(camera.turn), Math.cos(camera.turn)];
  const [rise, run] = [Math.sin(camera.pitch), Math.cos(camera.pitch)];
  const [right, up, forward] = [[cos, sin, 0], [-sin * rise, cos * rise, run], [-sin * run, cos * run, -rise]];
  const eye = camera.target.map((value, i) => value - forward[i] * camera.distance);
  const [focal, near] = [FOCAL * Math.min(width, height), camera.distance / 100];
  // From a position to [right, down, depth], and from that to the screen.
  const seen = (position) => {
    const offset = position.map((value, i) => value - eye[i]);
    return [dot(offset, right), -dot(offset, up), dot(offset, forward)];
  };
  const onScreen = ([x, y, depth]) => [width / 2 + (x * focal) / depth, height / 2 + (y * focal) / depth];
  return { width, height, right, up, forward, eye, focal, near, seen, onScreen };
}

function orbit(dx, dy) {
  camera.turn -= dx / 200;
  camera.pitch = clamp(camera.pitch + dy / 200, -FROM_ABOVE, FROM_ABOVE);
}

function pan(dx, dy) {
  const { right, up, focal } = cameraView();
  const step = camera.distance / focal;
  camera.target = camera.target.map((value, i) => value + (dy * up[i] - dx * right[i]) * step);
}

// What is under `place` stays there.
function zoom(factor, place) {
  const { width, height } = cameraView();
  const distance = clamp(camera.distance * factor, camera.home.radius / 1e4, camera.home.radius * 100);
  const moved = distance / camera.distance - 1;
  if (place) pan((place[0] - width / 2) * moved, (place[1] - height / 2) * moved);
  camera.distance = distance;
}

function centreOn(position) {
  camera.distance = cameraView().seen(position)[2] / 2;
  camera.target = position;
}

// Where the line of sight through a place meets the level `z`, or else passes the target.
function positionAtLevel([x, y], z) {
  const { width, height, right, up, forward, eye, focal } = cameraView();
  const ray = forward.map((value, i) => value + ((x - width / 2) * right[i] + (height / 2 - y) * up[i]) / focal);
  const depth = (z - eye[2]) / ray[2];
  const meets = depth > 0 && depth < 10 * camera.distance;
  return eye.map((value, i) => value + ray[i] * (meets ? depth : camera.distance));
}
