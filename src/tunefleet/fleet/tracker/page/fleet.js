// Devices choose much of what is shown, so it only ever enters the page as text nodes.
"use strict";

const REFRESH_MS = 1000, PATIENCE_MS = 5000, SHOWN_EVENTS = 30;
const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "m"]].find(([s]) => seconds >= 2 * s) ?? [1, "s"];
  return Math.floor(seconds / size) + unit;
}

const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

const quoted = (key) => `'${key}'`;

// The name by which `update` finds this node again.
function named(name, node) {
  node.dataset.name = name;
  return node;
}

// Changes only what differs, so that a selection, a tooltip and the scroll position all last.
function update(parent, wanted) {
  const nameOf = (node) => `${node.nodeName} ${node.dataset?.name ?? ""}`, known = new Map();
  for (const node of parent.childNodes) known.set(nameOf(node), [...(known.get(nameOf(node)) ?? []), node]);
  const kept = wanted.map((model) => {
    const node = known.get(nameOf(model))?.shift();
    if (!node) return model;
    if (node.nodeType === Node.TEXT_NODE) {
      if (node.data !== model.data) node.data = model.data;
      return node;
    }
    for (const { name, value } of model.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    update(node, [...model.childNodes]);
    return node;
  });
  for (const node of [...known.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of kept) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

// Each row starts with its name.
function table(titles, rows, ifNone) {
  if (!rows.length) return element("p", "faint", ifNone);
  const cell = (content, column) => {
    const made = element("td", "", content);
    made.dataset.title = titles[column];
    return made;
  };
  const head = element("thead", "", element("tr", "", ...titles.map((title) => element("th", "", title))));
  const body = rows.map(([name, ...cells]) => named(name, element("tr", "", ...cells.map(cell))));
  return element("table", "", head, element("tbody", "", ...body));
}

function useChart(shares, periods) {
  const shape = (tag, attributes) => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    return made;
  };
  const held = Math.round((100 * shares.reduce((sum, [share]) => sum + share, 0)) / (shares.length || 1));
  const chart = shape("svg", { class: "use", viewBox: `0 0 ${periods} 1`, preserveAspectRatio: "none", role: "img" });
  const bars = (place) => shares.map((each, index) => {
    const [bottom, height] = place(...each);
    return `M${periods - shares.length + index} ${bottom}v${-height}h1v${height}z`;
  }).join("");
  chart.append(
    Object.assign(shape("title", {}), { textContent: `Held ${held}% of the time. Red is out of service.` }),
    shape("path", { class: "held", d: bars((share) => [1, share]) }),
    shape("path", { class: "down", d: bars((share, down) => [1 - share, down]) }),
  );
  return chart;
}

function deviceRow(device, status) {
  const state = device.state + (device.state_s ? ` for ${duration(device.state_s)}` : "");
  const [holder, borrower] = device.holders;
  const remark = device.drained && !device.state.startsWith("drain") ? ", drained" : "";
  return [
    device.name,
    device.name,
    element("span", `state ${device.state.replace(" ", "-")}`, state + remark),
    holder ? `${holder} for ${duration(device.held_s)}${borrower ? `, lent to ${borrower}` : ""}` : "",
    useChart(device.use, status.use_periods),
    device.temperature_c ? `${Math.round(device.temperature_c)} \u00b0C` : "",
    device.last_fault ? `${device.last_fault} (${duration(device.last_fault_s)} ago)` : "",
  ];
}

function draw(status) {
  const span = duration(status.use_period_s * status.use_periods);
  const titles = ["device", "state", "holder", `use, last ${span}`, "heat", "last fault"];
  const total = (field) => status.keys.reduce((sum, each) => sum + each[field], 0);
  const summary = `${counted(status.devices.length, "device")}, ${total("free")} free, ${counted(total("pending"), "request")} waiting`;
  update(byId("summary"), [new Text(summary)]);
  update(byId("keys"), status.keys.flatMap(({ key, free, pending }) => {
    const devices = status.devices.filter((device) => device.key === key);
    const counts = element("span", "faint", `${free} of ${devices.length} free, ${pending} waiting`);
    const heading = element("h2", "", element("span", "key", quoted(key)), counts);
    const rows = devices.map((device) => deviceRow(device, status));
    return rows.length ? [named(key, element("section", "", heading, table(titles, rows)))] : [];
  }));
  byId("first-device").hidden = status.devices.length > 0;
  byId("legend").hidden = !status.devices.length;
  update(byId("address"), [new Text(`${location.hostname}:${status.port}`)]);
  const waits = status.waits.map((w) => [`${w.key} ${w.client}`, quoted(w.key), w.client, `${w.requests}`, duration(w.longest_s), w.reason]);
  update(byId("queue"), [table(["key", "client", "requests", "waited", "reason"], waits, "Nobody waits.")]);
  const events = status.events.slice(0, SHOWN_EVENTS).map((event) => [event.number, `${duration(event.age_s)} ago`, event.text]);
  update(byId("events"), [table(["when", "what"], events, "Nothing has happened yet.")]);
}

let answeredAt = null;

async function refresh() {
  let trouble = "";
  try {
    const response = await fetch("status.json", { signal: AbortSignal.timeout(PATIENCE_MS) });
    draw(await response.json());
    answeredAt = new Date();
  } catch {
    trouble = "The tracker does not answer.";
    if (answeredAt) {
      const age = duration((new Date() - answeredAt) / 1000);
      trouble += ` This is what it last said, at ${answeredAt.toLocaleTimeString()}, ${age} ago.`;
    }
  }
  update(byId("trouble"), [new Text(trouble)]);
  byId("trouble").hidden = !trouble;
  document.body.classList.toggle("stale", Boolean(trouble));
  setTimeout(refresh, REFRESH_MS);
}

refresh();
