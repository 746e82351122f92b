// Samplers and trainer over the first steps. The picture is still, and a curtain in CSS uncovers it.

const LEFT = 66;
const TRAINER_HEIGHT = 20;
const AXIS_HEIGHT = 18;
const GAP = 6;

const colourOf = (version) => `hsl(${(215 + 47 * version) % 360} 65% 50%)`;

/** Round times from 0 to `span`. */
function ticks(span, count) {
  const power = 10 ** Math.floor(Math.log10(span / count));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power * count >= span);
  return Array.from({ length: Math.floor(span / step) + 1 }, (_, index) => +(index * step).toPrecision(6));
}

/** Gives each rollout the first lane that is free when it starts. */
function intoLanes(bars) {
  const ends = [];
  const placed = bars.sort((a, b) => a[1] - b[1]).map(([, start, end]) => {
    const free = ends.findIndex((time) => time <= start);
    const lane = free < 0 ? ends.length : free;
    ends[lane] = end;
    return { start, end, lane };
  });
  return { placed, lanes: ends.length };
}

function paint(pen, width, height, ink, outcome) {
  const steps = outcome.history.slice(0, outcome.timeline_steps);
  const span = steps.at(-1).end;
  const toX = (time) => LEFT + (Math.min(time, span) / span) * (width - LEFT);
  const bar = (start, end, top, size) => {
    if (end > start) pen.fillRect(toX(start), top, toX(end) - toX(start), size);
  };
  const fill = (colour, ...place) => {
    pen.fillStyle = colour;
    bar(...place);
  };
  Object.assign(pen, { textBaseline: "middle", font: "11px system-ui" });
  const write = (text, x, y, align = "left", colour = ink) => {
    Object.assign(pen, { fillStyle: colour, textAlign: align });
    pen.fillText(text, x, y);
  };

  // The stretches in which samplers can draw, each under one version.
  const stretches = [{ from: 0, version: 0 }];
  steps.forEach((step, index) => {
    if (outcome.samplers > 0 && !step.syncs) return;
    const last = stretches.at(-1);
    last.to = outcome.samplers > 0 ? step.trained : step.start;
    stretches.push({ from: step.end, version: step.syncs ? index + 1 : last.version });
  });
  stretches.at(-1).to = span;

  const rows = 1 + Math.max(0, ...outcome.timeline.map(([sampler]) => sampler));
  const trainerTop = height - AXIS_HEIGHT - TRAINER_HEIGHT;
  const rowHeight = trainerTop / rows - GAP;
  for (let row = 0; row < rows; ++row) {
    const top = row * (rowHeight + GAP);
    write(`Sampler ${row + 1}`, 0, top + rowHeight / 2);
    fill("#8881", 0, span, top, rowHeight);
    const { placed, lanes } = intoLanes(outcome.timeline.filter(([sampler]) => sampler === row));
    const pitch = rowHeight / lanes;
    for (const { from, to, version } of stretches) {
      pen.fillStyle = colourOf(version); // Once, as parsing a colour costs more than drawing a bar.
      for (const { start, end, lane } of placed) {
        bar(Math.max(start, from), Math.min(end, to), top + lane * pitch, 0.8 * pitch);
      }
    }
  }

  const middle = trainerTop + TRAINER_HEIGHT / 2;
  write(outcome.trainers > 1 ? "Trainers" : "Trainer", 0, middle);
  fill("#8881", 0, span, trainerTop, TRAINER_HEIGHT);
  steps.forEach(({ start, trained }, index) => {
    fill(colourOf(index + 1), start, trained, trainerTop, TRAINER_HEIGHT);
    const [left, right] = [toX(start), toX(trained)];
    if (right - left > 22) write(`v${index + 1}`, (left + right) / 2, middle, "center", "black");
  });
  for (const time of ticks(span, width / 110)) {
    if (toX(time) < width - 20) write(`${time} s`, toX(time), height - AXIS_HEIGHT / 2 + 2, "center");
  }
}

export function drawTimeline(canvas, outcome) {
  const { width, height } = canvas.getBoundingClientRect();
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  paint(pen, width, height, getComputedStyle(canvas).color, outcome);
}
