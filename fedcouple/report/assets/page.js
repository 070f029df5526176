// Ties the figures to the page: the menus, the width of the screen, saving and printing.
const WHOLE = -1;

const spanOf = ({ rounds }) => (rounds[0] === rounds.at(-1) ? `Round ${rounds[0]}` : `Rounds ${rounds[0]}–${rounds.at(-1)}`);
const say = (holder, textContent) => holder.replaceChildren(Object.assign(document.createElement("p"), { textContent }));

// Fills a run's menus once. Only the reader changes them from then on, and Back returns to those choices.
function fillMenus(run, { windows, classes, opens }) {
  const rows = [[WHOLE, "Whole update"], ...classes.map(({ index, name }) => [index, name])];
  const groups = [["named", "Named clients"], ["others", "Clients not named"]];
  const options = {
    class: rows.filter(([row]) => windows.some(({ views }) => row in views)),
    window: windows.map((window, at) => [at, spanOf(window)]),
    group: groups.filter(([group]) => windows.some(({ pull }) => pull?.groups[group])),
  };
  const opening = { class: opens, window: windows.findIndex((window) => window.opens) }, menus = {};
  for (const menu of run.querySelectorAll("[data-choose]")) {
    const name = menu.dataset.choose, key = `${run.id} ${name}`, chosen = history.state?.[key] ?? opening[name];
    menu.append(...options[name].map(([value, label]) => new Option(label, value, false, String(value) === String(chosen))));
    menu.onchange = () => history.replaceState({ ...history.state, [key]: menu.value }, "");
    menus[name] = menu;
  }
  return menus;
}

function drawWindow(holders, menus, { clients, since, views }) {
  const window = views.windows[menus.window.value], view = window.views[menus.class.value];
  const label = (name) => menus[name].selectedOptions[0].text, span = spanOf(window).toLowerCase();
  if (view) {
    const describe = (i) => `${clients[window.clients[i]]}, round ${window.rounds[i]}`;
    const named = (i) => Number(window.rounds[i] >= (since[window.clients[i]] ?? Infinity));
    drawScatter(holders.pca, view, [["Not named", BLUE], ["Named by the audit", RED]], named, describe);
    const clusters = [["Larger cluster", "#009e73"], ["Smaller cluster", "#cc79a7"]];
    drawScatter(holders.kmeans, view, clusters, (i) => Number(view.cluster[i]), describe);
  } else {
    const drawn = views.windows.filter((other) => menus.class.value in other.views).map(spanOf).join(", ").toLowerCase();
    const text = `The page had no room for “${label("class")}” in ${span}. It has ${drawn}.`;
    for (const holder of [holders.pca, holders.kmeans]) say(holder, text);
  }
  holders.pca.dataset.shows = holders.kmeans.dataset.shows = `${label("class")} · ${span}`;
  if (!window.pull) return;
  const values = window.pull.groups[menus.group.value];
  if (values) drawPull(holders.pull, views.classes.map(({ name }) => name), values, window.pull.unit);
  else say(holders.pull, `${label("group")}: no such update in ${span}.`);
  holders.pull.dataset.shows = `${label("group")} · ${span}`;
}

function show(run) {
  const data = JSON.parse(run.querySelector("script").textContent);
  const holders = Object.fromEntries([...run.querySelectorAll("[data-draw]")].map((holder) => [holder.dataset.draw, holder]));
  const menus = data.views && fillMenus(run, data.views);
  let drawnAt;
  function draw() {
    if (run.clientWidth === drawnAt || !run.clientWidth) return;
    drawnAt = run.clientWidth;
    if (data.views) drawWindow(holders, menus, data);
    if (data.map) drawMap(holders.map, data);
    if (data.confusion) drawConfusion(holders.confusion, data.confusion);
  }
  run.onchange = () => drawWindow(holders, menus, data);
  draw();
  new ResizeObserver(() => requestAnimationFrame(draw)).observe(run);
}

function save(figure) {
  const svg = [...figure.querySelectorAll("svg")].find((candidate) => candidate.getClientRects().length);
  const title = figure.querySelector("h2").textContent, source = figure.closest("article").querySelector(".facts b, h1");
  const subtitle = [source.textContent, svg.parentNode.dataset.shows].filter(Boolean).join(" · ");
  // A name may hold control characters, which XML forbids.
  const text = new XMLSerializer().serializeToString(standalone(svg, title, subtitle)).replace(/[\0-\x1f]/g, " ");
  const href = URL.createObjectURL(new Blob([text], { type: "image/svg+xml" }));
  Object.assign(document.createElement("a"), { href, download: `${title} · ${subtitle}.svg` }).click();
}

document.querySelectorAll(".run").forEach(show);

for (const figure of document.querySelectorAll("figure")) {
  figure.append(Object.assign(document.createElement("button"), { textContent: "Save SVG", onclick: () => save(figure) }));
}

// A tap leaves its tip standing.
for (const event of ["scroll", "pointerdown"]) addEventListener(event, () => (tip.hidden = true));

addEventListener("beforeprint", () => {
  const folded = document.querySelectorAll("details:not([open])");
  for (const list of folded) list.open = true;
  addEventListener("afterprint", () => folded.forEach((list) => (list.open = false)), { once: true });
});
