// The page's charts, on Chart.js 3 or 4.
"use strict";
const theme = getComputedStyle(document.documentElement);
const INK = theme.getPropertyValue("--ink");
const BUDGET_COLOUR = "#d1342f";
Object.assign(Chart.defaults, {
  animation: false,
  maintainAspectRatio: false,
  color: theme.getPropertyValue("--quiet"),
  borderColor: theme.getPropertyValue("--rule"),
});
Chart.defaults.plugins.legend.position = "bottom";
Chart.defaults.plugins.legend.labels.boxWidth = 14;

const titled = (text) => ({ type: "linear", title: { display: true, text } });

/** An axis from zero, with ticks at round binary sizes. */
function bytesAxis(mostBytes) {
  const stepSize = 2 ** Math.ceil(Math.log2(Math.max(mostBytes, 8) / 7));
  const callback = (bytes) => formatBytes(bytes).replace(/\.?0+ (?=.iB)/, " ");
  const max = Math.ceil((1.02 * mostBytes) / stepSize) * stepSize;
  return { type: "linear", min: 0, max, ticks: { stepSize, callback } };
}

function line(label, colour, data, more = {}) {
  const style = { borderColor: colour, backgroundColor: colour, borderWidth: 1.5, pointRadius: 0 };
  return { label, data, ...style, ...more };
}

/** A budget far above the step would flatten it. */
const shownBudget = Math.min(report.budget_bytes, 3 * report.predicted_plain.peak_bytes);

function drawMemory(id, points, measured) {
  const kinds = [
    ["weights", "#5b6b82"], ["optimizer", "#a3b1c4"], ["gradients", "#8e6bbf"],
    ["activations", "#3b7dd8"], ["workspace", "#e08a1e"],
  ];
  const areas = kinds.map(([label, colour], kind) =>
    line(label, colour, points.map((point) => ({ x: point.at, y: point.bytes[kind] })),
      { stack: "kinds", fill: kind ? "-1" : "origin", borderWidth: 0, order: 1 }));
  const across = [0, report.op_count - 1].map((x) => ({ x, y: report.budget_bytes }));
  const lines = [line("budget", BUDGET_COLOUR, across, { stack: "budget", borderDash: [6, 4] })];
  if (measured) lines.push(line("measured", INK, measured, { stack: "measured", borderWidth: 1 }));
  new Chart(byId(id), {
    type: "line",
    data: { datasets: [...areas, ...lines] },
    options: {
      interaction: { mode: "index", intersect: false },
      scales: {
        x: { ...titled("op"), min: 0, max: report.op_count - 1 },
        y: { ...bytesAxis(Math.max(report.predicted_plain.peak_bytes, shownBudget)), stacked: true },
      },
      plugins: {
        tooltip: {
          filter: (item) => item.datasetIndex < kinds.length,
          callbacks: {
            title: (items) => items.slice(0, 1).flatMap(({ dataIndex }) =>
              [points[dataIndex].op, points[dataIndex].module].filter(Boolean)),
            label: (item) => `${item.dataset.label}: ${formatBytes(item.raw.y)}`,
          },
        },
      },
    },
  });
}

function drawLanes() {
  byId("lanes-caption").textContent = `${report.fits ? "Planned" : "Plain"}, predicted`;
  const lanes = ["compute", "to the host", "to the device"];
  const datasets = [
    ["wait", 0, BUDGET_COLOUR], ["recompute", 0, "#e08a1e"], ["forward", 0, "#3b7dd8"],
    ["backward", 0, "#8e6bbf"], ["offload", 1, "#1a9e77"], ["fetch", 2, "#5fc4a3"],
  ].filter(([label]) => report.lanes[label]).map(([label, lane, backgroundColor]) => ({
    label, backgroundColor, grouped: false, inflateAmount: 0,
    data: report.lanes[label].map((bar) => ({ x: bar.map((s) => 1000 * s), y: lanes[lane] })),
  }));
  const length = ({ raw, dataset }) => `${dataset.label}: ${(raw.x[1] - raw.x[0]).toFixed(2)} ms`;
  const seconds = (report.predicted ?? report.predicted_plain).step_seconds;
  new Chart(byId("lanes"), {
    type: "bar",
    data: { labels: lanes, datasets },
    options: {
      indexAxis: "y",
      scales: { x: { ...titled("milliseconds"), min: 0, max: 1000 * seconds, ticks: { includeBounds: false } } },
      plugins: { tooltip: { callbacks: { label: length } } },
    },
  });
}

function drawCurve() {
  const inMilliseconds = ({ x, y }) => ({ x, y: 1000 * y });
  const curve = report.curve.map(inMilliseconds);
  const upright = (x) => [0, 1.1 * curve[0].y].map((y) => ({ x, y }));
  const datasets = [
    line("plans", "#3b7dd8", curve, { pointRadius: 3 }),
    line("budget", BUDGET_COLOUR, upright(report.budget_bytes), { borderDash: [6, 4] }),
    line("floor", "#8894a4", upright(report.floor.bytes), { borderDash: [2, 3] }),
  ];
  if (report.measured) {
    const point = inMilliseconds({ x: report.measured.peak_bytes, y: report.measured.step_seconds });
    datasets.push(line("measured", INK, [point], { pointRadius: 5, pointStyle: "rectRot" }));
  }
  const label = ({ raw }) => `${formatBytes(raw.x)}: ${formatSeconds(raw.y / 1000)}`;
  new Chart(byId("curve"), {
    type: "line",
    data: { datasets },
    options: {
      scales: {
        x: { ...titled("budget"), ...bytesAxis(Math.max(curve.at(-1).x, shownBudget)) },
        y: { ...titled("step time, milliseconds"), min: 0 },
      },
      plugins: { tooltip: { callbacks: { title: () => "", label } } },
    },
  });
}

drawMemory("plain-memory", report.plain_memory);
byId("planned").hidden = !report.planned_memory;
if (report.planned_memory) drawMemory("planned-memory", report.planned_memory, report.measured_memory);
drawLanes();
drawCurve();
