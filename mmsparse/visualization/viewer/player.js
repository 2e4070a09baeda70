// Going from frame to frame.

const USUAL_PERIOD = 0.1; // seconds from one frame to the next, where they have no stamps
const LONGEST_WAIT = 2; // seconds; a pause in a recording is not waited out

let playing = null; // the timer of the next frame

// Stamps are nanoseconds in text, as numbers would lose their last digits.
const secondsBetween = (a, b) => (a.stamp && b.stamp ? Number(BigInt(b.stamp) - BigInt(a.stamp)) / 1e9 : NaN);

function showMoment() {
  const { frame } = shown;
  const elapsed = secondsBetween(frames[0], frame);
  const stamp = frame.stamp?.padStart(10, "0").replace(/\d{9}$/, ".$&");
  const parts = [frame.title, stamp && `stamp ${stamp}`, !isNaN(elapsed) && `${elapsed.toFixed(2)} s`];
  element("moment").textContent = element("moment").title = parts.filter(Boolean).join(" \u00b7 ");
  element("time").value = shown.index;
}

function showFrame(index) {
  loadFrame(clamp(index, 0, frames.length - 1));
  if (camera.home) followFrame();
  else resetCamera(OBLIQUE);
  if (section) cutSection();
  readOut(null);
  paintPoints();
  showCounts();
  showMoment();
  redraw();
}

function pause() {
  clearTimeout(playing);
  playing = null;
  element("play").textContent = "Play";
}

// `due` is when the frame on show was meant to appear, so the time of drawing does not add up.
function playOn(due) {
  const next = frames[shown.index + 1];
  if (!next) return pause();
  const stamped = secondsBetween(shown.frame, next);
  const seconds = stamped > 0 ? stamped : USUAL_PERIOD * (next.index - shown.frame.index);
  const nextDue = Math.max(due + 1000 * Math.min(seconds / element("speed").value, LONGEST_WAIT), performance.now());
  playing = setTimeout(() => {
    showFrame(shown.index + 1);
    playOn(nextDue);
  }, nextDue - performance.now());
}

function togglePlaying() {
  if (playing !== null) return pause();
  if (shown.index === frames.length - 1) showFrame(0);
  element("play").textContent = "Pause";
  playOn(performance.now());
}

function stopAt(index) {
  pause();
  showFrame(index);
}

function buildPlayer() {
  if (frames.length === 1) return;
  element("player").hidden = false;
  element("time").max = frames.length - 1;
  element("time").oninput = ({ target }) => stopAt(Number(target.value));
  element("play").onclick = togglePlaying;
  addEventListener("keydown", ({ key, target }) => {
    if (target.matches("select, input[type=number]")) return;
    if (key === " " && !target.matches("button, summary, input[type=checkbox]")) togglePlaying();
    if (key === "," || key === ".") stopAt(shown.index + (key === "." ? 1 : -1));
  });
}
