// Keeps the controls, the URL and the figures in step. The server computes and draws the charts.

import { drawTimeline } from "./timeline.js";

const READ_OUTS = {
  speedup: ({ speedup }) => (speedup === null ? "n/a" : `${speedup.toFixed(2)}×`),
  step_seconds: ({ step_seconds }) => `${step_seconds.toFixed(step_seconds < 10 ? 2 : 1)} s`,
  utilization: ({ utilization }) => `${Math.round(100 * utilization)}%`,
  staleness_mean: ({ staleness_mean }) => staleness_mean.toFixed(2),
  gradient_spikes: ({ gradient_spikes }) => gradient_spikes,
  drift: ({ drift }) => drift.toFixed(2),
  margin: ({ drift, stable }) => (stable ? `${Math.round(100 * (1 - drift))}%` : "none"),
  stable: ({ stable }) => (stable ? "stable" : "collapses"),
};
/** The frontier varies the other controls itself. */
const FRONTIER_INPUTS = ["model", "card", "samplers", "trainers", "prompts", "median_length", "sigma", "max_tokens"];

const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");
const form = document.querySelector("form");

async function ask(path) {
  try {
    return await (await fetch(path)).json();
  } catch {
    return { error: "The simulator does not answer; run halfbyte simulate --serve again." };
  }
}

/** Asks one question at a time, skips those that a newer one has overtaken, and never repeats the last. */
class Channel {
  #wanted;
  #asked;
  isBusy = false;

  constructor(path, receive) {
    Object.assign(this, { path, receive });
  }

  async want(query) {
    this.#wanted = query;
    if (this.isBusy) return;
    this.isBusy = true;
    while (this.#asked !== this.#wanted) {
      this.#asked = this.#wanted;
      this.receive(await ask(`${this.path}?${this.#asked}`));
    }
    this.isBusy = false;
  }
}

const asText = (value) => String(typeof value === "boolean" ? +value : value);
const toQuery = (names) => String(new URLSearchParams(names.map((name) => [name, values[name]])));

const controls = await ask("controls");
/** As text, and apart from the inputs: a URL or a flag may hold a value that no slider can show. */
const values = {};
const linked = new URLSearchParams(location.search);
for (const [name, first] of Object.entries(controls.values)) values[name] = linked.get(name) ?? asText(first);
let outcome = null;
let points = [];

const outcomes = new Channel("outcome", (answer) => {
  outcome = answer.error ? null : answer;
  byId("error").textContent = answer.error ?? "";
  main.classList.toggle("refused", !outcome);
  for (const [id, format] of Object.entries(READ_OUTS)) byId(id).textContent = outcome ? format(outcome) : "–";
  byId("stable").classList.toggle("collapses", !outcome?.stable);
  for (const [name, svg] of Object.entries(answer.charts ?? {})) byId(`${name}-chart`).innerHTML = svg;
  showControls();
  draw();
});

const frontiers = new Channel("frontier", (answer) => {
  points = answer.points ?? [];
  byId("best").disabled = !points.some((point) => point.is_best);
  byId("frontier-chart").innerHTML = answer.chart ?? "";
  byId("legend").textContent = answer.error ?? "";
  for (const [recipe, colour] of Object.entries(answer.colours ?? {})) {
    const entry = byId("legend").appendChild(document.createElement("span"));
    entry.textContent = recipe;
    entry.style.setProperty("--series", colour);
  }
});

function showControls() {
  for (const [name, value] of Object.entries(values)) {
    const input = form.elements[name];
    input.type === "checkbox" ? (input.checked = value === "1") : (input.value = value);
    if (input.type === "range") input.previousElementSibling.textContent = value;
  }
  const { dequantized, four_over_six, keep_last, keep_shared, trainers, samplers } = form.elements;
  const lacksShared = outcome !== null && !outcome.has_shared_experts;
  dequantized.disabled = keep_last.disabled = values.format === "bf16";
  four_over_six.disabled = values.format !== "nvfp4";
  keep_shared.disabled = values.format === "bf16" || lacksShared;
  byId("no-shared").hidden = !lacksShared;
  trainers.disabled = values.samplers === "0";
  if (trainers.disabled) samplers.previousElementSibling.textContent = "one GPU takes turns";
}

function draw() {
  if (!outcome) return;
  byId("basis").textContent = outcome.projected
    ? "Times are a projection from this card's datasheet."
    : `Times come from rates measured on this card${outcome.samplers ? "; the link's is a projection" : ""}.`;
  byId("sharded").hidden = !outcome.shards_gradients;
  drawTimeline(byId("timeline"), outcome);
}

async function change(changes) {
  for (const [name, value] of Object.entries(changes)) values[name] = asText(value);
  // Weights that are synced every n steps grow n - 1 steps old, so each of the two pushes the other.
  if (+values.sync_every > +values.max_staleness + 1) {
    if ("sync_every" in changes) values.max_staleness = asText(values.sync_every - 1);
    else values.sync_every = asText(+values.max_staleness + 1);
  }
  if (values.samplers === "0") values.trainers = "1";
  showControls();

  const names = Object.keys(values);
  const query = toQuery(names.filter((name) => values[name] !== asText(controls.values[name])));
  history.replaceState(null, "", query ? `?${query}` : location.pathname);
  main.ariaBusy = true;
  await outcomes.want(toQuery(names));
  if (outcome && !outcomes.isBusy) {
    const { tokens_per_second, drift } = outcome;
    await frontiers.want(`${toQuery(FRONTIER_INPUTS)}&${new URLSearchParams({ tokens_per_second, drift })}`);
  }
  main.ariaBusy = outcomes.isBusy || frontiers.isBusy;
}

function togglePlay() {
  byId("play").textContent = byId("curtain").toggleAttribute("hidden") ? "Play" : "Pause";
}

form.elements.model.append(...controls.models.map((name) => new Option(name)));
for (const [name, isMeasured] of Object.entries(controls.cards)) {
  form.elements.card.add(new Option(`${name.toUpperCase()} (${isMeasured ? "measured" : "projection"})`, name));
}
form.oninput = ({ target }) => change({ [target.name]: target.type === "checkbox" ? target.checked : target.value });
byId("best").onclick = () => change(points.find((point) => point.is_best).values);
byId("frontier-chart").onclick = ({ target }) => {
  const point = points.find(({ note }) => note === target.textContent);
  if (point) change(point.values);
};
byId("play").onclick = togglePlay;
addEventListener("resize", draw);
if (!matchMedia("(prefers-reduced-motion: reduce)").matches) togglePlay();
change({});
