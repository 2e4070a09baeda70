// The panel of settings and legends.

const counters = new Map(); // the element that shows the number of each kind in the legends

function legendRow(kind) {
  const box = make("input", { type: "checkbox", checked: !kind.hidden });
  box.style.accentColor = kind.colour;
  box.onchange = () => {
    kind.hidden = !box.checked;
    paintPoints();
    redraw();
  };
  counters.set(kind, make("span", { className: "faint" }));
  const row = make("label");
  row.append(box, make("span", { className: "name", textContent: kind.name }), counters.get(kind));
  return row;
}

// Those of the frame on show. A class's is of all its points, whether or not they are drawn.
function showCounts() {
  const { count, total, labellings, groups } = shown.frame;
  element("count").textContent = `${count < total ? `${spell(count)} of ` : ""}${spell(total)} points`;
  const classes = named(labellings, colouring.legend?.name)?.classes ?? [];
  for (const kind of colouring.legend?.classes ?? []) {
    counters.get(kind).textContent = spell(named(classes, kind.name)?.points ?? 0);
  }
  for (const kind of boxKinds) {
    const boxes = groups.filter((group) => group.name === kind.name).flatMap((group) => group.boxes).length;
    counters.get(kind).textContent = `${spell(boxes)} ${boxes === 1 ? "box" : "boxes"}`;
  }
}

function chooseMode(mode) {
  colouring.mode = mode;
  colouring.legend = mode.legend ?? colouring.legend;
  element("classes").replaceChildren(...(colouring.legend?.classes ?? []).map(legendRow));
  element("scale").hidden = !mode.scale;
  if (mode.scale) {
    element("ramp").style.background = `linear-gradient(90deg, ${mode.ramp.map((parts) => `rgb(${parts})`)})`;
    const digits = clamp(2 - Math.floor(Math.log10(mode.scale[1] - mode.scale[0])), 0, 6);
    ["low", "high"].forEach((end, i) => (element(end).textContent = mode.scale[i].toFixed(digits)));
  }
}

function buildPanel() {
  document.title = element("title").textContent = page.title || "Point cloud";
  element("note").textContent = page.note;
  const modes = colourModes();
  element("mode").append(...modes.map((mode) => new Option(mode.name)));
  const most = Math.max(...frames.map((frame) => frame.count));
  element("size").value = most < 2000 ? 5 : most < 20000 && frames.length === 1 ? 3 : 2;
  element("score").parentElement.hidden = !hasScores;
  element("box-mode").parentElement.hidden = !hasTracks;
  const extras = [
    frames.some((frame) => frame.range) && rangeKind,
    hasTracks && frames.length > 1 && trailKind,
    allGroups.some((group) => group.velocities) && velocityKind,
  ];
  element("boxes").append(...[...boxKinds, ...extras.filter(Boolean)].map(legendRow));
  chooseMode(modes[0]);

  element("mode").onchange = ({ target }) => {
    chooseMode(modes[target.selectedIndex]);
    showCounts();
    paintPoints();
    redraw();
  };
  element("size").oninput = element("shade").onchange = element("box-mode").onchange = () => redraw();
  element("score").oninput = ({ target }) => {
    element("least").textContent = `\u2265 ${Number(target.value).toFixed(2)}`;
    drawOverlays();
  };
  for (const [button, pitch] of [["reset", OBLIQUE], ["top", FROM_ABOVE]]) {
    element(button).onclick = () => {
      resetCamera(pitch);
      redraw();
    };
  }
}
