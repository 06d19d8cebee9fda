// The two Plotly charts.

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Plotly reads a few HTML tags in labels, links among them, and templates in %{...}.
const label = (text) => plain(text).replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

const AXES = {
  Time: { of: (candidate) => candidate.seconds, units: [[7200, 3600, " h"], [120, 60, " min"], [0, 1, " s"]] },
  Cost: { of: (candidate) => candidate.cost, prefix: "$" },
  Tokens: { of: (candidate) => candidate.tokens },
  Candidates: { of: (candidate) => candidate.index + 1 },
};

/** The axes on which the board has figures for every candidate. */
const axesOf = (board) =>
  Object.keys(AXES).filter(
    (name) => board.candidates.every((c) => AXES[name].of(c) !== null) && (name === "Time" || board.candidates.some(AXES[name].of)),
  );

function draw(element, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: colour("grid"), zeroline: false, automargin: true, ticklabelstandoff: 8 };
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("muted") };
  const common = {
    font,
    margin: { l: 76, r: 20, t: 30, b: 16 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    hovermode: "closest",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { ...font, color: colour("ink") }, align: "left" },
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1.03, yanchor: "bottom" },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ticksuffix: " µs", ...yaxis },
  };
  return Plotly.react(element, traces, { ...common, ...layout }, { displayModeBar: false, responsive: true });
}

function drawNothing(element, text) {
  const annotations = [{ text, showarrow: false, xref: "paper", yref: "paper", font: { size: 14 } }];
  return draw(element, [], { xaxis: { visible: false }, yaxis: { visible: false }, annotations });
}

const extent = (values) => values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);

/** A logarithmic axis from `low` to `high`, with round ticks that are written out. */
function logAxis(low, high) {
  const decades = Math.log10(high / low);
  const axis = { type: "log", range: [Math.log10(low), Math.log10(high)] };
  if (decades < 0.7) return axis;
  const tickvals = [];
  for (let power = Math.floor(axis.range[0]); power <= axis.range[1]; power++)
    for (const step of decades > 3.5 ? [1] : decades > 2 ? [1, 3] : [1, 2, 5]) tickvals.push(step * 10 ** power);
  return { ...axis, tickvals, tickformat: ",~r" };
}

/** Of many points, one for each small cell of the plot: the rest would lie under it. */
function thinned(candidates, x) {
  if (candidates.length <= 1500) return candidates;
  const y = (candidate) => Math.log(candidate.score);
  const [[left, right], [bottom, top]] = [x, y].map((of) => extent(candidates.map(of)));
  const cell = (c) => `${Math.round((90 * (x(c) - left)) / (right - left))} ${Math.round((36 * (y(c) - bottom)) / (top - bottom))}`;
  return [...new Map(candidates.map((candidate) => [cell(candidate), candidate])).values()];
}

function drawProgress(board, axisName, selected, yardstick) {
  const timed = board.candidates.filter((candidate) => candidate.score);
  if (!timed.length) return drawNothing($("progress"), "No candidate has been timed.");
  const axis = AXES[axisName], end = extent(board.candidates.map(axis.of))[1];
  const [, unit, ticksuffix] = axis.units?.find(([from]) => end >= from) ?? [0, 1, ""];
  const x = (candidate) => axis.of(candidate) / unit;
  const points = (name, candidates, marker) => ({
    name,
    marker,
    mode: "markers",
    cliponaxis: false,
    x: candidates.map(x),
    y: candidates.map((candidate) => candidate.score),
    customdata: candidates.map((candidate) => candidate.index),
    text: candidates.map((c) => `<b>${micros(c.score)} µs</b>  ${label(`${c.id} ${c.origin}`)}<br>${label(c.idea.slice(0, 80))}`),
    hoverinfo: "text",
  });
  // The title is held from a verdict on, and verdicts need not arrive in the order of their proposals.
  let reached = 0;
  const steps = board.winners.map((winner) => (reached = Math.max(reached, x(winner))));
  const scores = board.winners.map((winner) => winner.score);
  const line = { shape: "hv", color: colour("accent"), width: 2.5 };
  const ring = { size: 17, color: "rgba(0,0,0,0)", line: { color: colour("ink"), width: 1.5 } };
  const traces = [
    points("Candidates", thinned(timed, x), { color: colour("dot"), size: timed.length > 500 ? 4 : 7, opacity: 0.6 }),
    { mode: "lines", x: [...steps, end / unit], y: [...scores, scores.at(-1)], line, hoverinfo: "skip", showlegend: false },
    { ...points("Won its duel", board.winners, { color: colour("accent"), size: scores.length > 50 ? 5 : 8 }), x: steps },
    { ...points("", selected?.score ? [selected] : [], ring), showlegend: false, hoverinfo: "skip" },
  ];
  const levels = Object.entries(yardstick).filter(([, value]) => value);
  const [low, high] = extent([...timed.map((candidate) => candidate.score), ...levels.map(([, value]) => value)]);
  const margin = Math.max(1.05, (high / low) ** 0.09);
  return draw($("progress"), traces, {
    uirevision: board.id + axisName,
    xaxis: { ticksuffix, tickprefix: axis.prefix, showgrid: false, rangemode: "tozero" },
    yaxis: logAxis(low / margin, high * margin),
    shapes: levels.map(([name, y]) => ({
      type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: { color: colour(name), width: 1.5, dash: "dot" },
    })),
    annotations: levels.map(([name, y]) => ({
      text: `${name} ${micros(y)} µs`, xref: "paper", x: 1, xanchor: "right", y: Math.log10(y),
      yanchor: name === "floor" ? "top" : "bottom", showarrow: false, font: { color: colour(name) },
    })),
  });
}

function drawShapes(shapes) {
  if (!shapes.length) return drawNothing($("shapes"), "This candidate was not timed.");
  const few = shapes.length <= 5;
  const differs = (name) => shapes.some(({ shape }) => shape[name] !== shapes[0].shape[name]);
  const short = ({ shape }) => shapeLabel(Object.fromEntries(Object.entries(shape).filter(([name]) => few || differs(name))));
  const series = [["Baseline", "baseline_us", "baseline"], ["Ours", "time_us", "accent"], ["Floor", "floor_us", "floor"]];
  const traces = series.map(([name, field, tint]) => ({
    name,
    type: "bar",
    y: shapes.map((shape) => shape[field] || null),
    marker: { color: colour(tint), opacity: tint === "accent" ? 1 : 0.6, cornerradius: 3 },
    text: few ? shapes.map((shape) => micros(shape[field])) : undefined,
    textposition: "outside",
    cliponaxis: false,
    hovertext: shapes.map((shape) => `${label(shapeLabel(shape.shape))}<br>${name} <b>${micros(shape[field])} µs</b>`),
    hoverinfo: "text",
  }));
  const [low, high] = extent(traces.flatMap((trace) => trace.y).filter(Boolean));
  const ticktext = shapes.map((shape) => label(short(shape).slice(0, 60)).replace(/(.{16,}?) /g, "$1<br>"));
  return draw($("shapes"), traces, {
    bargap: 0.3,
    bargroupgap: 0.08,
    dragmode: false,
    xaxis: { tickvals: shapes.map((_, index) => index), ticktext, showgrid: false },
    yaxis: high > 12 * low ? { ...logAxis(low / 3, high * 1.8), title: { text: "log scale", standoff: 10, font: { size: 12 } } } : { range: [0, high * 1.15] },
  });
}
