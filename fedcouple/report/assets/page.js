// Draws the figures that answer to the reader. Names only ever go in as text, never as markup.
"use strict";
const INK = "#1c2430", MUTED = "#566070", RULE = "#c9ced6", RED = "#d55e00", BLUE = "#0072b2";
const VERDICT_COLOURS = ["#c3d3e0", "#e9c46a", RED, "#3b0d00", "#8a93a0", "#a23b96"];
const WHOLE = -1, SCALE = 999;
const tip = document.getElementById("tip");

function shape(parent, tag, attributes, text) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (text !== undefined) node.textContent = text;
  parent.append(node);
  return node;
}

function canvas(holder, width, height) {
  holder.replaceChildren();
  const viewBox = `0 0 ${width} ${height}`;
  return shape(holder, "svg", { viewBox, "font-family": "system-ui, sans-serif", "font-size": 11, fill: INK });
}

const clipped = (text, length) => ([...text].length > length ? [...text].slice(0, length - 1).join("") + "…" : text);
const rounded = (value) => String(Number(value.toPrecision(2)));

// `describe` gets a position in the figure's own units, and returns text or nothing.
function explain(svg, describe) {
  svg.onpointermove = (event) => {
    const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    tip.textContent = describe(at.x, at.y) || "";
    tip.hidden = !tip.textContent;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - 380))}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight)}px`;
  };
  svg.onpointerleave = () => (tip.hidden = true);
}

function legend(svg, x, entries) {
  for (const [label, fill] of entries) {
    shape(svg, "rect", { x, y: 4, width: 10, height: 10, rx: 2, fill });
    x += shape(svg, "text", { x: x + 14, y: 13 }, label).getComputedTextLength() + 28;
  }
}

function ticks(low, high, count) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const values = [];
  for (let index = Math.ceil(low / step); index * step <= high; index++) values.push(index * step);
  return values;
}

function scatter(holder, view, groups, groupOf, describe) {
  const svg = canvas(holder, 340, 310), left = 42, right = 334, top = 24, bottom = 276;
  const axis = (values, from, to) => {
    const least = Math.min(...values), most = Math.max(...values), margin = (most - least) * 0.06 || 1;
    const low = least - margin, high = most + margin, unit = view.unit || 1;
    const place = (value) => from + ((value - low) / (high - low)) * (to - from);
    return [values.map(place), ticks(low * unit, high * unit, 6).map((tick) => [rounded(tick), place(tick / unit)])];
  };
  const [xs, xTicks] = axis(view.x, left, right), [ys, yTicks] = axis(view.y, bottom, top);
  shape(svg, "rect", { x: left, y: top, width: right - left, height: bottom - top, fill: "none", stroke: RULE });
  for (const [label, x] of xTicks) shape(svg, "text", { x, y: bottom + 14, "text-anchor": "middle", fill: MUTED }, label);
  for (const [label, y] of yTicks) shape(svg, "text", { x: left - 5, y: y + 4, "text-anchor": "end", fill: MUTED }, label);
  shape(svg, "text", { x: (left + right) / 2, y: 305, "text-anchor": "middle" }, "First component");
  shape(svg, "text", { transform: "translate(10 150) rotate(-90)", "text-anchor": "middle" }, "Second component");
  const r = xs.length > 200 ? 2.2 : 3.8;
  xs.forEach((cx, i) => shape(svg, "circle", { cx, cy: ys[i], r, fill: groups[groupOf(i)][1], "fill-opacity": 0.75 }));
  legend(svg, left, groups.filter((_, group) => xs.some((_, i) => groupOf(i) === group)));
  explain(svg, (x, y) => {
    const distances = xs.map((cx, i) => Math.hypot(cx - x, ys[i] - y)), least = Math.min(...distances);
    return least < 8 && describe(distances.indexOf(least));
  });
}

// `cell` gives a row and column's strength from 0 to 1, its colour, its label and its description.
function heatmap(holder, names, side, cell, entries) {
  const size = side / names.length, font = Math.min(11, size * 0.85), labels = names.map((name) => clipped(name, 16));
  const left = 8 + 0.6 * font * Math.max(...labels.map((label) => label.length)), top = entries ? 24 : 4;
  const svg = canvas(holder, left + side + 2, top + side + left * (size < 16 ? 1 : 0.8) + 2);
  labels.forEach((label, row) => {
    const middle = (row + 0.5) * size + font / 3, text = { "font-size": font, "text-anchor": "end" };
    shape(svg, "text", { ...text, x: left - 4, y: top + middle }, label);
    shape(svg, "text", { ...text, transform: `translate(${left + middle} ${top + side + 7}) rotate(${size < 16 ? -90 : -50})` }, label);
    names.forEach((_, column) => {
      const { strength, fill, count } = cell(row, column), x = left + column * size, y = top + row * size;
      if (strength) shape(svg, "rect", { x, y, width: size, height: size, fill, "fill-opacity": strength });
      if (count && size > 24) {
        const centre = { x: x + size / 2, y: y + size / 2 + 4, "text-anchor": "middle" };
        shape(svg, "text", { ...centre, fill: strength > 0.6 ? "#fff" : INK }, count);
      }
    });
  });
  shape(svg, "rect", { x: left, y: top, width: side, height: side, fill: "none", stroke: RULE });
  if (entries) legend(svg, left, entries);
  explain(svg, (x, y) => {
    const row = Math.floor((y - top) / size), column = Math.floor((x - left) / size);
    return row in names && column in names && cell(row, column).text;
  });
}

function drawPull(holder, names, pull, group) {
  const values = pull.groups[group], limit = rounded(pull.unit * SCALE);
  const cell = (row, column) => {
    if (row === column) return {};
    const later = Math.max(row, column), value = values[(later * (later - 1)) / 2 + Math.min(row, column)];
    const text = `${names[row]} and ${names[column]}\npull ${rounded(value * pull.unit)}`;
    return { strength: Math.abs(value) / SCALE, fill: value > 0 ? RED : BLUE, text };
  };
  heatmap(holder, names, names.length > 24 ? 600 : 252, cell, [[`+${limit}`, RED], [`−${limit}`, BLUE]]);
}

function drawConfusion(holder, { names, held, cells }) {
  const counts = new Map(cells.map(([row, column, count]) => [row * names.length + column, count]));
  if (names.length > 24) Object.assign(holder.parentNode.style, { gridColumn: "1 / -1", maxWidth: "720px" });
  heatmap(holder, names, names.length > 24 ? 600 : 420, (row, column) => {
    const count = counts.get(row * names.length + column) || 0;
    const text = `${count} of ${held[row]} examples of ${names[row]}\nare taken for ${names[column]}`;
    return { strength: count && count / held[row], fill: row === column ? BLUE : RED, count, text };
  });
}

function drawMap(holder, { clients, since, malicious, map }) {
  // The rows that matter keep their names however many others there are.
  const notable = clients.filter((_, client) => since[client] || malicious.includes(client)).length;
  const tall = Math.min(13, 650 / (notable || 1)), short = Math.min(13, 520 / (clients.length - notable || 1));
  const top = 24, left = 120, width = 950, step = width / map.rounds.length;
  const height = (client) => (client < notable ? tall : short);
  const yOf = (client) => top + Math.min(client, notable) * tall + Math.max(0, client - notable) * short;
  const bottom = yOf(clients.length), svg = canvas(holder, 1080, bottom + 34);
  const paths = map.kinds.map(() => []), gap = (size) => (size > 4 ? size - 0.8 : size).toFixed(2);
  map.rounds.forEach((cells, column) => {
    for (let at = 0; at < cells.length; at += 3) {
      const corner = `${(left + column * step).toFixed(2)} ${yOf(cells[at]).toFixed(2)}`;
      paths[cells[at + 1]].push(`M${corner}h${gap(step)}v${gap(height(cells[at]))}h-${gap(step)}z`);
    }
  });
  paths.forEach((parts, kind) => shape(svg, "path", { d: parts.join(""), fill: VERDICT_COLOURS[kind] }));
  legend(svg, left, map.kinds.map((kind, at) => [kind, VERDICT_COLOURS[at]]).filter((_, at) => paths[at].length));
  let free = 0;
  clients.forEach((name, client) => {
    const y = yOf(client) + height(client) / 2;
    if (y < free) return;
    free = y + 11;
    const label = clipped(name, 15) + (malicious.includes(client) ? " ●" : "");
    shape(svg, "text", { x: left - 6, y: y + 3, "text-anchor": "end", "font-size": 10, fill: since[client] ? INK : MUTED }, label);
  });
  for (const round of ticks(map.first - 0.5, map.first + map.rounds.length - 0.5, 12).filter(Number.isInteger)) {
    const x = left + (round - map.first + 0.5) * step;
    shape(svg, "text", { x, y: bottom + 14, "text-anchor": "middle", fill: MUTED }, round);
  }
  shape(svg, "text", { x: left + width / 2, y: bottom + 30, "text-anchor": "middle" }, "Round");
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

// Fills a menu with [value, label] pairs. Returns the choice: the first of `wishes` that is on offer.
function offer(select, options, ...wishes) {
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  const values = options.map(([value]) => String(value));
  return (select.value = wishes.map(String).find((wish) => values.includes(wish)) ?? values[0]);
}

function drawWindows(run, holder, { clients, since, views }) {
  const menu = (name) => run.querySelector(`[data-choose=${name}]`), { windows } = views;
  const rows = [[WHOLE, "Whole update"], ...views.classes.map(({ index, name }) => [index, name])];
  const opening = windows.findIndex((window) => window.opens);
  offer(menu("class"), rows.filter(([row]) => windows.some((window) => row in window.views)), views.opens);
  if (views.classes.length > 24) holder("pull").closest(".trio").classList.add("large");
  let wantedGroup = "named";
  function draw(event) {
    const row = menu("class").value;
    const spans = windows.map(({ rounds }, at) => [at, `Rounds ${rounds[0]}–${rounds.at(-1)}`]);
    const drawn = spans.filter(([at]) => row in windows[at].views);
    const window = windows[offer(menu("window"), drawn, menu("window").value, opening)], view = window.views[row];
    const describe = (i) => `${clients[window.clients[i]]}, round ${window.rounds[i]}`;
    const named = (i) => Number(window.rounds[i] >= (since[window.clients[i]] ?? Infinity));
    scatter(holder("pca"), view, [["Not named", BLUE], ["Named by the audit", RED]], named, describe);
    const clusters = [["Larger cluster", "#009e73"], ["Smaller cluster", "#cc79a7"]];
    scatter(holder("kmeans"), view, clusters, (i) => Number(view.cluster[i]), describe);
    if (!window.pull) return;
    if (event?.target === menu("group")) wantedGroup = menu("group").value;
    const groups = [["named", "Named clients"], ["others", "Clients not named"]];
    const group = offer(menu("group"), groups.filter(([key]) => key in window.pull.groups), wantedGroup);
    drawPull(holder("pull"), views.classes.map(({ name }) => name), window.pull, group);
  }
  run.querySelector(".controls").onchange = draw;
  draw();
}

for (const run of document.querySelectorAll(".run")) {
  const data = JSON.parse(run.querySelector("script").textContent);
  const holder = (name) => run.querySelector(`[data-draw=${name}]`);
  if (data.views) drawWindows(run, holder, data);
  if (data.map) drawMap(holder("map"), data);
  if (data.confusion) drawConfusion(holder("confusion"), data.confusion);
}

for (const figure of document.querySelectorAll("figure")) {
  const button = figure.appendChild(Object.assign(document.createElement("button"), { textContent: "Save SVG" }));
  button.onclick = () => {
    const svg = new XMLSerializer().serializeToString(figure.querySelector("svg"));
    const href = URL.createObjectURL(new Blob([svg], { type: "image/svg+xml" }));
    const download = `${figure.querySelector("h2").textContent}.svg`;
    Object.assign(document.createElement("a"), { href, download }).click();
  };
}
