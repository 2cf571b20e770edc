// Everything that comes from the run goes into the page through textContent, so names stay text.
"use strict";

const REFRESH_MS = 2000;
const STATES = { unreachable: "the auxiliary peer does not answer" };
const byId = (id) => document.getElementById(id);
const orDash = (value, format) => (value === null || value === undefined ? "–" : format(value));
const count = (value) => value.toLocaleString("en");
const speed = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
const percent = (value) => `${Math.floor(100 * value)}%`;
const loss = (value) => value.toFixed(4);

function duration(seconds) {
  const [days, hours, minutes] = [86400, 3600, 60].map((unit) => Math.floor(seconds / unit));
  if (days) return `${days}d ${hours % 24}h`;
  return hours ? `${hours}h ${minutes % 60}m` : `${minutes}m ${Math.floor(seconds % 60)}s`;
}

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// Rewriting text that has not changed would undo the reader's selection.
function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

function fillTable(id, headings, rows, whenEmpty) {
  const cell = (text, column) => {
    const made = element("td", text);
    made.dataset.label = headings[column];
    return made;
  };
  const parts = rows.length
    ? [
        element("thead", element("tr", ...headings.map((heading) => element("th", heading)))),
        element("tbody", ...rows.map((row) => element("tr", ...row.map(cell)))),
      ]
    : [element("caption", whenEmpty)];
  if (byId(id).textContent !== parts.map((part) => part.textContent).join("")) byId(id).replaceChildren(...parts);
}

function showState(state, reason) {
  setText("reason", reason ?? "");
  byId("reason").hidden = !reason;
  setText("state", STATES[state] ?? state);
  byId("state").className = state;
}

function peerRow(peer) {
  const names = [...new Set([peer.nickname, peer.name].filter(Boolean))];
  return [
    names.length > 1 ? `${names[0]} (${names[1]})` : (names[0] ?? peer.id),
    peer.trains ? (peer.device ?? "–") : "auxiliary",
    peer.trains ? speed(peer.samples_per_second) : "–",
    peer.reachability,
    orDash(peer.bandwidth, speed),
    orDash(peer.waiting, percent),
    orDash(peer.last_step, count),
    peer.delay ?? "–",
  ];
}

function showSummary(run) {
  document.title = `${run.name} · Potluck`;
  setText("name", run.name);
  showState(run.state, run.reason ?? run.divergence ?? run.limit);
  const done = run.total_steps ? run.step / run.total_steps : run.total_samples ? Math.min(run.samples / run.total_samples, 1) : 0;
  const bySamples = run.total_samples ? ` (${percent(done)} of ${count(run.total_samples)} samples)` : "";
  const total = run.total_steps ? ` of ${count(run.total_steps)} (${percent(done)})` : bySamples;
  const next = run.state === "training" && run.next_step_share ? `; the next is ${percent(run.next_step_share)} full` : "";
  setText("progress-text", `Step ${count(run.step)}${total}${next}`);
  byId("progress").hidden = !total;
  byId("progress").value = done;
  const figures = {
    "Training loss": orDash(run.loss, loss),
    [run.held_out ? `Held-out loss, step ${count(run.held_out.step)}` : "Held-out loss"]: orDash(run.held_out?.loss, loss),
    "Samples a second": orDash(run.samples_per_second, speed),
    "Samples so far": count(run.samples),
    "Trainers": count(run.peers.filter((peer) => peer.trains).length),
    "Time left": orDash(run.seconds_left, duration),
  };
  byId("figures").replaceChildren(
    ...Object.entries(figures).map(([name, value]) => element("div", element("dt", name), element("dd", value))),
  );
  const peerHeadings = ["Name", "Device", "Samples/s", "Reachability", "Mbit/s up", "Waiting", "Last step in", "Late"];
  fillTable("peers", peerHeadings, run.peers.map(peerRow), "No peer is in touch");
  const credit = run.leaderboard.map((entry, place) => [`${place + 1}`, entry.name, count(entry.samples)]);
  fillTable("leaderboard", ["#", "Name", "Samples"], credit, "No step has been made yet");
  const when = (time) => new Date(1000 * time).toLocaleString([], { dateStyle: "short", timeStyle: "short" });
  fillTable("incidents", ["When", "What"], run.incidents.map((entry) => [when(entry.time), entry.text]), "None");
  const invited = run.join.includes("YOUR_INVITE");
  setText("join-text", `${invited ? "Ask the organiser for an invite. Then install" : "Install"} Potluck, and run:`);
  setText("join", run.join);
}

function showCurves(curves) {
  const colour = (name) => getComputedStyle(document.body).getPropertyValue(name);
  const line = (curve, name, colourName, mode) => ({
    x: curve.steps, y: curve.values, name, mode, line: { color: colour(colourName), width: 1.5 },
  });
  const draw = (id, lines, rangemode) => {
    const axis = { gridcolor: colour("--line"), zeroline: false, automargin: true, fixedrange: true };
    const layout = {
      margin: { t: 8, r: 8, b: 36, l: 36 },
      font: { color: colour("--faint"), family: "system-ui, sans-serif" },
      paper_bgcolor: colour("--card"),
      plot_bgcolor: colour("--card"),
      hovermode: "x",
      legend: { x: 1, xanchor: "right", y: 1 },
      xaxis: { ...axis, title: { text: "step" } },
      yaxis: { ...axis, rangemode },
    };
    Plotly.react(id, lines, layout, { displayModeBar: false, responsive: true });
  };
  const heldOut = line(curves.held_out, "held-out", "--second", "lines+markers");
  draw("loss", [line(curves.training, "training", "--main", "lines"), heldOut], "normal");
  draw("throughput", [line(curves.throughput, "samples/s", "--main", "lines")], "tozero");
}

async function fetchJson(path) {
  return (await fetch(path, { cache: "no-store", signal: AbortSignal.timeout(15000) })).json();
}

async function refresh() {
  try {
    const run = await fetchJson("summary.json");
    if (run.state === "starting") return showState(run.state);
    showSummary(run);
    if (window.Plotly) showCurves(await fetchJson("curves.json"));
  } catch (error) {
    showState("unreachable");
    console.warn(error);
  }
}

async function keepFresh() {
  if (!document.hidden) await refresh();
  setTimeout(keepFresh, REFRESH_MS);
}

keepFresh();
window.addEventListener("load", refresh); // the charts' library is large, and comes last
