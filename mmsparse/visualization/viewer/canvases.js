// Points are drawn into a depth buffer in JavaScript, so the page also works where there is no
// WebGL, as on many servers and remote desktops. Lines and letters have canvases of their own.

const PICKING_REACH = 8; // pixels
const INK = "#e6edf3", FAINT = "#9198a1", RIM = "#0d1117c0";

const sizeOf = (box) => [Math.max(box.clientWidth, 1), Math.max(box.clientHeight, 1)];

class Raster {
  constructor(canvas) {
    this.canvas = canvas;
  }

  // `size` is the side of a point, in pixels.
  clear(size) {
    const [width, height] = sizeOf(this.canvas);
    if (this.width !== width || this.height !== height) {
      Object.assign(this.canvas, { width, height });
      Object.assign(this, { width, height, image: new ImageData(width, height) });
      this.nearness = new Float32Array(width * height); // 0 where there is no point
      this.owners = new Int32Array(width * height);
    }
    this.nearness.fill(0);
    this.size = size;
  }

  plot(point, x, y, nearness) {
    const { width, height, size, nearness: nearest, owners } = this;
    const left = x - size / 2, top = y - size / 2;
    if (!(left >= 0 && top >= 0 && left <= width - size && top <= height - size)) return;
    const first = (top | 0) * width + (left | 0);
    for (let row = first; row < first + size * width; row += width) {
      for (let at = row; at < row + size; at++) {
        if (nearness > nearest[at]) {
          nearest[at] = nearness;
          owners[at] = point;
        }
      }
    }
  }

  // Points that `bright` does not mark are dimmed.
  show(colours, { shaded = false, bright = null } = {}) {
    const { nearness, owners } = this;
    const pixels = new Uint32Array(this.image.data.buffer);
    for (let at = 0; at < pixels.length; at++) {
      if (!nearness[at]) pixels[at] = 0;
      else pixels[at] = !bright || bright[owners[at]] ? colours[owners[at]] : dimmed(colours[owners[at]]);
    }
    if (shaded) this.shade();
    this.canvas.getContext("2d").putImageData(this.image, 0, 0);
  }

  // A pixel darkens with how far it lies behind its neighbours, which shows shape without normals.
  shade() {
    const { nearness, size } = this;
    const [bytes, step] = [this.image.data, size * this.width];
    for (let at = step; at < nearness.length - step; at++) {
      const own = nearness[at];
      if (!own) continue;
      const behind =
        Math.max(nearness[at - size] - own, 0) + Math.max(nearness[at + size] - own, 0) +
        Math.max(nearness[at - step] - own, 0) + Math.max(nearness[at + step] - own, 0);
      bytes[4 * at + 3] = 125 + 130 / (1 + (40 * behind) / own);
    }
  }

  // The point that is drawn nearest to a place, or null.
  pointAt(place) {
    const [x, y] = place.map(Math.floor);
    let [best, least] = [null, PICKING_REACH];
    for (let row = Math.max(y - PICKING_REACH, 0); row < Math.min(y + PICKING_REACH, this.height); row++) {
      for (let column = Math.max(x - PICKING_REACH, 0); column < Math.min(x + PICKING_REACH, this.width); column++) {
        const [at, gap] = [row * this.width + column, Math.hypot(column - x, row - y)];
        if (this.nearness[at] && gap < least) [best, least] = [this.owners[at], gap];
      }
    }
    return best < shown.frame.count ? best : null; // the frame may have changed since the drawing
  }
}

// A cleared context that is as sharp as the screen.
function penOf(canvas) {
  const [width, height] = sizeOf(canvas).map((side) => Math.round(side * devicePixelRatio));
  Object.assign(canvas, { width, height });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return Object.assign(pen, { lineJoin: "round", font: "11px system-ui, sans-serif", textAlign: "center" });
}

// A dark rim sets lines and letters off from points of the same colour.
function strokeWithRim(pen, colour, lineWidth = 1.5) {
  Object.assign(pen, { strokeStyle: RIM, lineWidth: lineWidth + 1.7 }).stroke();
  Object.assign(pen, { strokeStyle: colour, lineWidth }).stroke();
}

function writeWithRim(pen, text, x, y, colour) {
  Object.assign(pen, { strokeStyle: RIM, lineWidth: 3, fillStyle: colour });
  pen.strokeText(text, x, y, 200);
  pen.fillText(text, x, y, 200);
}

function drawRing(pen, [x, y]) {
  pen.beginPath();
  pen.arc(x, y, 7, 0, 2 * Math.PI);
  strokeWithRim(pen, INK);
}
