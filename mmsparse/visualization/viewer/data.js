// The frames of the page, and their columns. A single cloud is a page of one frame.
// The scripts share one scope, in the order that page.py gives. Names reach the page as text only.
"use strict";

const element = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
const spell = (number) => number.toLocaleString("en");
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

const page = JSON.parse(element("page").textContent);
const frames = [...document.querySelectorAll("script.frame")].map((one) => JSON.parse(one.textContent));

const SAMPLE = 20000; // points come in random order, so the first few are a sample
const ARRAYS = {
  i1: Int8Array, u1: Uint8Array, i2: Int16Array, u2: Uint16Array, i4: Int32Array, u4: Uint32Array,
  i8: BigInt64Array, u8: BigUint64Array, f4: Float32Array, f8: Float64Array,
};

// Only the base64 of the rows from `start` to `end` is decoded.
function bytesOf(column, start, end) {
  const [from, to] = [start * column.size, end * column.size];
  const raw = atob(column.data.slice(4 * Math.floor(from / 3), 4 * Math.ceil(to / 3)));
  const bytes = new Uint8Array(to - from);
  for (let i = 0, skipped = from % 3; i < bytes.length; i++) bytes[i] = raw.charCodeAt(skipped + i);
  return bytes;
}

function numbersOf(column, end, start = 0) {
  const numbers = new Float64Array(end - start);
  if (!column.size) return numbers.fill(column.base / 10 ** column.decimals);
  const stored = new ARRAYS[column.type](bytesOf(column, start, end).buffer);
  const [base, divisor] = [column.base ?? 0, 10 ** (column.decimals ?? 0)];
  for (let i = 0; i < numbers.length; i++) numbers[i] = (base + Number(stored[i])) / divisor;
  return numbers;
}

// One value, with all the digits that its file has and no more.
function textOf(column, row) {
  if ("decimals" in column) return numbersOf(column, row + 1, row)[0].toFixed(column.decimals);
  const bytes = bytesOf(column, row, row + 1);
  if (column.type === "text") return new TextDecoder().decode(bytes).replace(/\0+$/, "");
  const [value] = new ARRAYS[column.type](bytes.buffer);
  for (let digits = 1; column.type === "f4" && digits <= 9; digits++) {
    const short = Number(value.toPrecision(digits));
    if (Math.fround(short) === value) return String(short);
  }
  return String(value);
}

const named = (list, name) => list.find((item) => item.name === name);
const sampleOf = (frame, column) => numbersOf(column, Math.min(frame.count, SAMPLE)).filter(Number.isFinite);

// The values between which all lie but a `share` at each end.
function spanOf(values, share) {
  const sorted = Float64Array.from(values).sort();
  const skipped = Math.floor(share * sorted.length);
  return sorted.length ? [sorted[skipped], sorted.at(-1 - skipped)] : [];
}

// A sphere around a frame's boxes, and all but its farthest points.
function extentOf(frame) {
  const boxes = frame.groups.flatMap((group) => group.boxes);
  const spans = frame.xyz.map((column, axis) => {
    const marks = [...spanOf(sampleOf(frame, column), 0.01), ...boxes.map((box) => box[axis])];
    return marks.length ? spanOf(marks, 0) : [0, 0];
  });
  const diagonal = Math.hypot(...spans.map(([low, high]) => high - low));
  const radius = boxes.reduce((most, box) => Math.max(most, ...box.slice(3, 6)), diagonal / 2);
  return { centre: spans.map(([low, high]) => (low + high) / 2), radius: radius || 1 };
}

// The frame on show. Only its positions are kept decoded.
const shown = { index: 0, frame: null, xyz: [] };

function loadFrame(index) {
  const frame = frames[index];
  Object.assign(shown, { index, frame, xyz: frame.xyz.map((column) => numbersOf(column, frame.count)) });
}

const positionOf = (point) => shown.xyz.map((values) => values[point]);
