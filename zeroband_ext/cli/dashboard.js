// Names and events come from the network, so they only ever become text nodes.
"use strict";

const COLOURS = ["#2f6fde", "#e0762b", "#1f9d74", "#b052c0", "#c9404d", "#8a7a1e", "#2a9db8", "#7b8494"];
const WORKING = ["training", "in a round", "in a call"];
const KEPT_SAMPLES = 3600;
const SHOWN_ROUTES = 64;
const SHARE_WINDOW_SECONDS = 30;
const WIDTH = 540, HEIGHT = 170, LEFT = 76, RIGHT = WIDTH - 26, TOP = 8, AXIS = 22;

let samples = [];
const colours = new Map();

function colourOf(name) {
  if (!colours.has(name)) colours.set(name, COLOURS[colours.size % COLOURS.length]);
  return colours.get(name);
}

function html(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const fill = (id, children) => document.getElementById(id).replaceChildren(...children);
const row = (...cells) => html("tr", ...cells.map((cell) => html("td", cell)));
const short = (value) => Math.abs(value) >= 1e6 ? value.toExponential(2) : `${+value.toPrecision(4)}`;
// In halves, so that the largest numbers do not overflow.
const partOf = (value, low, high) => high > low ? (value / 2 - low / 2) / (high / 2 - low / 2) : 0.5;

function swatchOf(name) {
  const swatch = Object.assign(html("span"), { className: "swatch" });
  swatch.style.background = colourOf(name);
  return swatch;
}

function islandRow(island) {
  const share = island.seconds_running ? island.seconds_waiting / island.seconds_running : 0;
  const speed = island.link_bytes_per_second;
  return row(
    html("strong", swatchOf(island.name), island.name), island.state, island.address || "dials out only",
    island.ranks, island.steps, island.pseudo_gradient_norm.toPrecision(3),
    speed ? `${(speed * 8 / 1e6).toFixed(0)} Mbit/s` : "-",
    `${island.seconds_waiting.toFixed(island.seconds_waiting < 10 ? 1 : 0)} s (${(100 * share).toFixed(0)}%)`);
}

// For each island, its stretches of unbroken presence.
function stays() {
  const found = new Map();
  samples.forEach((sample, position) => {
    for (const island of sample.islands) {
      if (!found.has(island.name)) found.set(island.name, []);
      const own = found.get(island.name);
      if (own.at(-1)?.at(-1).position !== position - 1) own.push([]);
      own.at(-1).push({ ...island, time: sample.time, position });
    }
  });
  return found;
}

function plot(id, height, draw) {
  const end = samples.at(-1).time, span = Math.max(end - samples[0].time, 10);
  const x = (time) => RIGHT - (RIGHT - LEFT) * (end - time) / span;
  const clock = [0, 0.5, 1].map((part) => {
    const time = end - span * part;
    const label = new Date(time * 1000).toLocaleTimeString([], { hourCycle: "h23" });
    return svg("text", { x: x(time), y: height - 4, "text-anchor": "middle" }, label);
  });
  document.getElementById(id).setAttribute("viewBox", `0 0 ${WIDTH} ${height}`);
  fill(id, [...clock, ...draw(x)]);
}

// Axes, and a line for each curve. `x` places a point's first number.
function chart(curves, x, bottom, top) {
  const y = (value) => TOP + (HEIGHT - TOP - AXIS) * (1 - partOf(value, bottom, top));
  return [
    ...[bottom, bottom / 2 + top / 2, top].flatMap((value) => [
      svg("line", { x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) }),
      svg("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, short(value)),
    ]),
    ...curves.filter((curve) => curve.points.length).map(({ name, points, colour }) => svg("path", {
      d: `M${points.map(([at, value]) => `${x(at)} ${y(value)}`).join("L")}h0`,
      stroke: colour ?? colourOf(name),
    }, svg("title", {}, name))),
  ];
}

function lines(id, islands, valueAt, ceiling) {
  const curves = [...islands].flatMap(([name, own]) => own.map((stay) => ({
    name,
    points: stay.map((point, i) => [point.time, valueAt(stay, i)]).filter(([, value]) => value !== null),
  })));
  const most = curves.flatMap((c) => c.points).reduce((top, [, value]) => Math.max(top, value), 0.001);
  const unit = 10 ** Math.floor(Math.log10(most));
  plot(id, HEIGHT, (x) => chart(curves, x, 0, ceiling ?? Math.ceil(most / unit) * unit));
}

function agreement() {
  const points = samples.filter((each) => each.agreement !== null).map((each) => [each.time, each.agreement]);
  const bottom = points.some(([, value]) => value < -0.05) ? -1 : 0;
  plot("agreement", HEIGHT, (x) => chart([{ name: "agreement", points, colour: "#7b8494" }], x, bottom, 1));
}

// One reported number, by island, over the run's steps.
function numberSection(name, history, islands) {
  const curves = Object.entries(history).map(([island, points]) => ({ name: island, points }));
  const all = curves.flatMap((curve) => curve.points);
  const range = (axis) => [Math.min, Math.max].map((pick) => all.reduce((a, p) => pick(a, p[axis]), all[0][axis]));
  const latest = islands.filter((island) => Object.hasOwn(island.reported, name)).map((island) => {
    const value = island.reported[name];
    return html("span", swatchOf(island.name), `${island.name} ${value === null ? "not finite" : short(value)}`);
  });
  const picture = svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": name });
  if (all.length) {
    const [first, last] = range(0);
    const x = (step) => LEFT + (RIGHT - LEFT) * partOf(step, first, last);
    picture.append(...chart(curves, x, ...range(1)), ...[first, (first + last) / 2, last].map(
      (step) => svg("text", { x: x(step), y: HEIGHT - 4, "text-anchor": step === last ? "end" : "middle" }, `step ${Math.round(step)}`)));
  }
  return html("section", html("h2", name), Object.assign(html("p", ...latest), { className: "legend" }), picture);
}

function numbers({ history, islands }) {
  const series = new Map(Object.entries(history));
  const names = [...new Set([...series.keys(), ...islands.flatMap((each) => Object.keys(each.reported))])];
  names.sort((a, b) => (b === "loss") - (a === "loss") || a.localeCompare(b));
  fill("numbers", names.map((name) => numberSection(name, series.get(name) ?? {}, islands)));
}

function trainingShare(stay, i) {
  const now = stay[i];
  const then = stay[Math.max(0, i - SHARE_WINDOW_SECONDS)];
  const recent = now.seconds_running > then.seconds_running;
  const running = now.seconds_running - (recent ? then.seconds_running : 0);
  const waiting = now.seconds_waiting - (recent ? then.seconds_waiting : 0);
  return running ? 100 * Math.min(1, Math.max(0, 1 - waiting / running)) : null;
}

function membership(islands) {
  const lane = 26;
  plot("membership", TOP + islands.size * lane + AXIS, (x) => [...islands].flatMap(([name, own], i) => {
    const y = TOP + i * lane;
    const label = name.length > 11 ? `…${name.slice(-10)}` : name;
    const bars = own.flatMap((stay) => {
      const working = (point) => WORKING.includes(point.state);
      const starts = stay.filter((point, j) => j === 0 || working(point) !== working(stay[j - 1]));
      return starts.map((point, j) => svg("rect", {
        x: x(point.time), y, height: lane - 10,
        width: Math.max(2, x((starts[j + 1] ?? stay.at(-1)).time) - x(point.time)),
        fill: colourOf(name), opacity: working(point) ? 1 : 0.3,
      }));
    });
    return [svg("text", { x: LEFT - 8, y: y + 12, "text-anchor": "end" }, label, svg("title", {}, name)), ...bars];
  }));
}

function show({ survey, error, summary, settings, waits, routes }) {
  fill("title", [`Run ${survey.run}: round ${survey.round}, step ${survey.global_step}`]);
  fill("settings", [`coordinated by ${survey.coordinator || "zeroband coordinator"} · ${settings}`]);
  const alerts = error ? [error] : waits;
  fill("alerts", alerts.map((text) => html("p", text)));
  fill("summary", Object.entries(summary).map(([heading, line]) => html("tr", html("th", heading), html("td", line))));
  fill("routes", routes.slice(0, SHOWN_ROUTES).map((line) => row(line)));
  fill("islands", survey.islands.map(islandRow));
  fill("events", survey.events.slice(-8).reverse().map((e) => row(`${e.seconds_ago.toFixed(0)} s ago`, e.text)));
  numbers(survey);
  if (!samples.length) return;
  agreement();
  const islands = stays();
  lines("round-time", islands, (stay, i) => stay[i].round_seconds || null);
  lines("training", islands, trainingShare, 100);
  membership(islands);
}

async function refresh() {
  setTimeout(refresh, 1000);
  const since = samples.at(-1)?.time ?? 0;
  let state;
  try {
    state = await (await fetch(`state?since=${since}`)).json();
  } catch {
    return fill("alerts", [html("p", "zeroband dashboard has stopped; these figures are old.")]);
  }
  const newest = samples.at(-1)?.time ?? 0;
  samples = samples.concat(state.samples.filter((sample) => sample.time > newest)).slice(-KEPT_SAMPLES);
  show(state);
}

refresh();
