// Names and events come from the network, so they only ever become text nodes.
"use strict";

const COLOURS = ["#2f6fde", "#e0762b", "#1f9d74", "#b052c0", "#c9404d", "#8a7a1e", "#2a9db8", "#7b8494"];
const WORKING = ["training", "in a round", "in a call"];
const KEPT_SAMPLES = 3600;
const SHARE_WINDOW_SECONDS = 30;
const WIDTH = 540, LEFT = 76, RIGHT = WIDTH - 26, TOP = 8, AXIS = 22;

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

function islandRow(island) {
  const swatch = Object.assign(html("span"), { className: "swatch" });
  swatch.style.background = colourOf(island.name);
  const share = island.seconds_running ? island.seconds_waiting / island.seconds_running : 0;
  const speed = island.link_bytes_per_second;
  return row(
    html("strong", swatch, island.name), island.state, island.address || "dials out only",
    island.ranks, island.steps, island.pseudo_gradient_norm.toPrecision(3),
    speed ? `${(speed * 8 / 1e6).toFixed(0)} Mbit/s` : "-",
    `${island.seconds_waiting.toFixed(0)} s (${(100 * share).toFixed(0)}%)`);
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

function lines(id, islands, valueAt, ceiling) {
  const height = 170;
  const curves = [...islands].flatMap(([name, own]) => own.map((stay) => ({
    name,
    points: stay.map((point, i) => [point.time, valueAt(stay, i)]).filter(([, value]) => value !== null),
  })));
  const most = curves.flatMap((c) => c.points).reduce((top, [, value]) => Math.max(top, value), 0.001);
  const unit = 10 ** Math.floor(Math.log10(most));
  const top = ceiling ?? Math.ceil(most / unit) * unit;
  const y = (value) => TOP + (height - TOP - AXIS) * (1 - value / top);
  plot(id, height, (x) => [
    ...[0, top / 2, top].flatMap((value) => [
      svg("line", { x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) }),
      svg("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, +value.toPrecision(3)),
    ]),
    ...curves.filter((curve) => curve.points.length).map(({ name, points }) => svg("path", {
      d: "M" + points.map(([time, value]) => `${x(time)} ${y(value)}`).join("L"),
      stroke: colourOf(name),
    }, svg("title", {}, name))),
  ]);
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

function show({ survey, error }) {
  fill("title", [`Run ${survey.run}: round ${survey.round}, step ${survey.global_step}`]);
  const settings = Object.entries(survey.settings).map(([k, v]) => `${k.replace("ZEROBAND_", "")}=${v}`);
  fill("settings", [[`coordinated by ${survey.coordinator || "zeroband coordinator"}`, ...settings].join(" · ")]);
  const waits = [{ ...survey, name: "The run" }, ...survey.islands].filter((each) => each.waiting_for);
  const alerts = error ? [error] : waits.map((each) => `${each.name} waits for ${each.waiting_for}`);
  fill("alerts", alerts.map((text) => html("p", text)));
  fill("islands", survey.islands.map(islandRow));
  fill("events", survey.events.slice(-8).reverse().map((e) => row(`${e.seconds_ago.toFixed(0)} s ago`, e.text)));
  if (!samples.length) return;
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
