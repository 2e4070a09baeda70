// The values of the point under the pointer. A click holds them, so that they can be copied.

const readout = { point: null, held: false };

function valuesOf(point) {
  const { xyz, labellings, fields } = shown.frame;
  const ofColumn = (column) => [column.name, textOf(column, point)];
  const ofLabelling = ({ name, classes, labels }) => [name, classes[numbersOf(labels, point + 1, point)[0]].name];
  return [...xyz.map(ofColumn), ...labellings.map(ofLabelling), ...fields.map(ofColumn)];
}

// `point` is an index into the frame on show, or null for none.
function readOut(point, held = false) {
  Object.assign(readout, { point, held: held && point !== null });
  element("readout").hidden = point === null;
  element("readout").classList.toggle("held", readout.held);
  element("held").textContent = readout.held ? "Esc lets go of this point" : "Click to hold this point";
  const rows = (point === null ? [] : valuesOf(point)).map(([name, value]) => {
    const row = make("tr");
    row.append(make("th", { textContent: name }), make("td", { textContent: value }));
    return row;
  });
  element("values").replaceChildren(...rows);
}
