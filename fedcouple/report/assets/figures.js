// Draws each figure at the width that it has on screen, so that its text keeps its size.
// Names only ever go in as text, never as markup.
"use strict";
const INK = "#1c2430", MUTED = "#566070", RULE = "#c9ced6", RED = "#d55e00", BLUE = "#0072b2", PURPLE = "#a23b96";
const VERDICT_COLOURS = { accepted: "#c3d3e0", "down-weighted": "#e9c46a", dropped: RED, banned: "#3b0d00", rejected: "#8a93a0" };
const FAMILY = "system-ui, sans-serif", FONT = 12, LINE = 17, SCALE = 999;
const CENTRED = { "text-anchor": "middle" }, ENDING = { "text-anchor": "end" };
const tip = document.getElementById("tip");
const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: `${FONT}px ${FAMILY}` });

const widthOf = (text) => ruler.measureText(text).width;
const rounded = (value) => String(Number(value.toPrecision(2)));

// Without its middle, since names often differ only at one end.
function shortened(text, room) {
  const letters = [...text];
  for (let kept = Math.min(letters.length >> 1, room >> 2); widthOf(text) > room && kept > 0; kept--) {
    text = `${letters.slice(0, kept).join("")}…${letters.slice(-kept).join("")}`;
  }
  return text;
}

function shape(parent, tag, attributes, text) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (text !== undefined) node.textContent = text;
  parent.append(node);
  return node;
}

function canvas(holder) {
  holder.replaceChildren();
  return shape(holder, "svg", { "font-family": FAMILY, "font-size": FONT, fill: INK });
}

function resize(svg, width, height) {
  for (const [name, value] of Object.entries({ width, height, viewBox: `0 0 ${width} ${height}` })) svg.setAttribute(name, value);
}

// Frames the plot in `box`, names its axes, and ends the figure `below` pixels under it.
function finish(svg, { left, right, top, bottom }, below, xName, yName) {
  shape(svg, "rect", { x: left, y: top, width: right - left, height: bottom - top, fill: "none", stroke: RULE });
  shape(svg, "text", { ...CENTRED, x: (left + right) / 2, y: bottom + below + 14 }, xName);
  shape(svg, "text", { ...CENTRED, transform: `translate(12 ${(top + bottom) / 2}) rotate(-90)` }, yName);
  resize(svg, right + 8, bottom + below + 20);
}

// `describe` gets a position in the figure's own units, and returns text or nothing.
function explain(svg, describe) {
  svg.onpointermove = svg.onclick = (event) => {
    const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    tip.textContent = describe(at.x, at.y) || "";
    tip.hidden = !tip.textContent;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth))}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight)}px`;
  };
  svg.onpointerleave = () => (tip.hidden = true);
}

// Lays out [label, colour] entries in lines of at most `width`, and returns the height that they take.
function legend(svg, width, entries) {
  let x = 0, y = 0;
  for (const [label, fill] of entries) {
    if (x && x + 14 + widthOf(label) > width) [x, y] = [0, y + LINE];
    if (fill) shape(svg, "rect", { x, y: y + 4, width: 10, height: 10, rx: 2, fill });
    shape(svg, "text", { x: x + (fill ? 14 : 0), y: y + 13 }, label);
    x += widthOf(label) + 28;
  }
  return entries.length ? y + LINE + 7 : 4;
}

function ticks(low, high, count) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const values = [];
  for (let index = Math.ceil(low / step); index * step <= high; index++) values.push(index * step);
  return values;
}

function drawScatter(holder, view, groups, groupOf, describe) {
  const svg = canvas(holder), width = Math.min(holder.clientWidth, 520);
  const top = legend(svg, width, groups.filter((_, group) => view.x.some((_, i) => groupOf(i) === group)));
  const box = { left: 52, right: width - 8, top, bottom: top + 0.75 * width };
  const axis = (values, from, to) => {
    const least = Math.min(...values), most = Math.max(...values), margin = (most - least) * 0.06 || 1;
    const low = least - margin, high = most + margin, unit = view.unit || 1;
    const place = (value) => from + ((value - low) / (high - low)) * (to - from);
    return [values.map(place), ticks(low * unit, high * unit, 6).map((tick) => [rounded(tick), place(tick / unit)])];
  };
  const [xs, xTicks] = axis(view.x, box.left, box.right), [ys, yTicks] = axis(view.y, box.bottom, top);
  for (const [label, x] of xTicks) shape(svg, "text", { ...CENTRED, x, y: box.bottom + 15, fill: MUTED }, label);
  for (const [label, y] of yTicks) shape(svg, "text", { ...ENDING, x: box.left - 5, y: y + 4, fill: MUTED }, label);
  const r = xs.length > 200 ? 2.2 : 3.8;
  xs.forEach((cx, i) => shape(svg, "circle", { cx, cy: ys[i], r, fill: groups[groupOf(i)][1], "fill-opacity": 0.75 }));
  finish(svg, box, 18, "First component", "Second component");
  explain(svg, (x, y) => {
    const distances = xs.map((cx, i) => Math.hypot(cx - x, ys[i] - y)), least = Math.min(...distances);
    return least < 12 && describe(distances.indexOf(least));
  });
}

// `cell` gives a row and column's strength from 0 to 1, its colour, its count and its description.
// A row is never lower than its name: with many classes the figure scrolls instead.
function heatmap(holder, names, cell, entries, xName, yName) {
  const svg = canvas(holder), labels = names.map((name) => shortened(name, 90));
  const longest = Math.max(...labels.map(widthOf)), left = Math.ceil(longest) + 24;
  const size = Math.max(FONT + 1, Math.min(names.length < 4 ? 70 : 42, (holder.clientWidth - left - 8) / names.length));
  const side = Math.floor(size * names.length), top = legend(svg, left + side, entries), upright = size < 22;
  labels.forEach((label, row) => {
    const middle = (row + 0.5) * size + FONT / 3;
    shape(svg, "text", { ...ENDING, x: left - 4, y: top + middle }, label);
    shape(svg, "text", { ...ENDING, transform: `translate(${left + middle} ${top + side + 7}) rotate(${upright ? -90 : -50})` }, label);
    names.forEach((_, column) => {
      const { strength, fill, count } = cell(row, column), x = left + column * size, y = top + row * size;
      if (strength) shape(svg, "rect", { x, y, width: size, height: size, fill, "fill-opacity": strength });
      if (count && widthOf(count) < size) {
        shape(svg, "text", { ...CENTRED, x: x + size / 2, y: y + size / 2 + 4, fill: strength > 0.6 ? "#fff" : INK }, count);
      }
    });
  });
  finish(svg, { left, right: left + side, top, bottom: top + side }, longest * (upright ? 1 : 0.8) + 12, xName, yName);
  explain(svg, (x, y) => {
    const row = Math.floor((y - top) / size), column = Math.floor((x - left) / size);
    return row in names && column in names && cell(row, column).text;
  });
}

function drawPull(holder, names, values, unit) {
  const limit = rounded(unit * SCALE);
  const cell = (row, column) => {
    if (row === column) return {};
    const later = Math.max(row, column), value = values[(later * (later - 1)) / 2 + Math.min(row, column)];
    const text = `${names[row]} and ${names[column]}\npull ${rounded(value * unit)}`;
    return { strength: Math.abs(value) / SCALE, fill: value > 0 ? RED : BLUE, text };
  };
  heatmap(holder, names, cell, [[`Together, +${limit}`, RED], [`Apart, −${limit}`, BLUE]], "Other class", "Class");
}

function drawConfusion(holder, { names, held, cells }) {
  const counts = new Map(cells.map(([row, column, count]) => [row * names.length + column, count]));
  const cell = (row, column) => {
    const count = counts.get(row * names.length + column) || 0;
    const text = `${count} of ${held[row]} examples of ${names[row]}\nare taken for ${names[column]}`;
    return { strength: count && count / held[row], fill: row === column ? BLUE : RED, count, text };
  };
  heatmap(holder, names, cell, [["Right", BLUE], ["Wrong", RED]], "Predicted class", "True class");
}

function drawMap(holder, { clients, since, malicious, map }) {
  const svg = canvas(holder), right = holder.clientWidth - 8, colourOf = (kind) => VERDICT_COLOURS[kind] ?? PURPLE;
  const used = new Set(map.rounds.flatMap((cells) => cells.filter((_, at) => at % 3 === 1)));
  const entries = map.kinds.filter((_, kind) => used.has(kind)).map((kind) => [kind, colourOf(kind)]);
  const top = legend(svg, right, malicious.length ? [...entries, ["● a true attacker in the simulation"]] : entries);
  const labels = clients.map((name, client) => shortened(name, Math.min(160, right / 4)) + (malicious.includes(client) ? " ●" : ""));
  const left = Math.max(...labels.map(widthOf)) + 26, step = (right - left) / map.rounds.length;
  // The rows that matter keep their names however many others there are.
  const notable = clients.filter((_, client) => since[client] || malicious.includes(client)).length;
  const tall = Math.min(Math.max(14, 42 / clients.length), 700 / (notable || 1));
  const short = Math.min(Math.max(14, 42 / clients.length), 520 / (clients.length - notable || 1));
  const height = (client) => (client < notable ? tall : short);
  const yOf = (client) => top + Math.min(client, notable) * tall + Math.max(0, client - notable) * short;
  const bottom = yOf(clients.length), paths = map.kinds.map(() => []);
  const extent = (size) => (size > 4 ? size - 0.8 : Math.max(size, 1)).toFixed(2);
  map.rounds.forEach((cells, column) => {
    for (let at = 0; at < cells.length; at += 3) {
      const corner = `${(left + column * step).toFixed(2)} ${yOf(cells[at]).toFixed(2)}`;
      paths[cells[at + 1]].push(`M${corner}h${extent(step)}v${extent(height(cells[at]))}h-${extent(step)}z`);
    }
  });
  paths.forEach((parts, kind) => shape(svg, "path", { d: parts.join(""), fill: colourOf(map.kinds[kind]) }));
  let free = 0;
  labels.forEach((label, client) => {
    const y = yOf(client) + height(client) / 2;
    if (y < free) return;
    free = y + FONT + 1;
    shape(svg, "text", { ...ENDING, x: left - 6, y: y + 4, fill: since[client] ? INK : MUTED }, label);
  });
  for (const round of ticks(map.first - 0.5, map.first + map.rounds.length - 0.5, (right - left) / 50).filter(Number.isInteger)) {
    const x = Math.min(left + (round - map.first + 0.5) * step, right + 8 - widthOf(round) / 2);
    shape(svg, "text", { ...CENTRED, x, y: bottom + 15, fill: MUTED }, round);
  }
  finish(svg, { left, right, top, bottom }, 18, "Round", "Client");
  explain(svg, (x, y) => {
    const column = Math.floor((x - left) / step), cells = map.rounds[column] || [];
    for (let at = 0; at < cells.length; at += 3) {
      const [client, kind, reason] = cells.slice(at, at + 3);
      if (y >= yOf(client) && y < yOf(client + 1)) {
        return `${clients[client]}, round ${map.first + column}: ${map.kinds[kind]}\n${map.reasons[reason]}`;
      }
    }
  });
}

// A copy of a figure that can stand alone: under its title and subtitle, on white.
function standalone(figure, title, subtitle) {
  const svg = canvas(document.createElement("div")), { width, height } = figure.viewBox.baseVal, margin = 12;
  const full = Math.ceil(Math.max(width, 1.4 * widthOf(title), widthOf(subtitle))) + 2 * margin, top = 52;
  shape(svg, "title", {}, `${title}: ${subtitle}`);
  shape(svg, "rect", { width: "100%", height: "100%", fill: "#fff" });
  shape(svg, "text", { x: margin, y: 24, "font-size": 14, "font-weight": "bold" }, title);
  shape(svg, "text", { x: margin, y: 42, fill: MUTED }, subtitle);
  const copy = svg.appendChild(figure.cloneNode(true));
  for (const [name, value] of Object.entries({ x: margin, y: top, width, height })) copy.setAttribute(name, value);
  resize(svg, full, Math.ceil(top + height + margin));
  return svg;
}
