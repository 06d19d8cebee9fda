// One candidate: its verdict, source, diff, profile, prompt and reply.

/** One figure from the shapes' `field`, by the rule that gives the score. */
function aggregate(board, shapes, field) {
  const values = shapes.map((shape) => shape[field]), mean = (list) => list.reduce((a, b) => a + b, 0) / list.length;
  if (Array.isArray(board.ranking)) return mean(values.map((value, n) => value * board.ranking[n])) / mean(board.ranking) || null;
  return { last: values.at(-1), mean: mean(values), geom: Math.exp(mean(values.map(Math.log))) }[board.ranking] || null;
}

async function unpack(base64) {
  const binary = atob(base64), bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  const text = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
  const [dossiers, ...paragraphs] = text.split("\n");
  return { dossiers: JSON.parse(dossiers), paragraphs };
}

async function dossierOf(board, candidate) {
  const number = Math.floor(candidate.index / board.chunk);
  const { paragraphs, dossiers } = await (board.opened[number] ??= unpack(board.chunks[number]));
  const dossier = dossiers[candidate.index % board.chunk];
  const [files, prompt, reply, sizes] = dossier.texts.map((numbers) => JSON.parse(numbers.map((n) => paragraphs[n]).join("\\n\\n")));
  const bytes = Uint8Array.from(dossier.figures.match(/../g) ?? [], (digits) => parseInt(digits, 16));
  const figure = (column, n) => new DataView(bytes.buffer).getFloat32(4 * (column * sizes.length + n), true);
  const shapes = sizes.map((shape, n) => (
    { shape, time_us: figure(0, n), baseline_us: figure(1, n), floor_us: figure(2, n), launch_us: figure(3, n) }
  ));
  return { ...dossier, shapes, files: new Map(Object.entries(files)), prompt, reply };
}

const linkTo = (id) => Object.assign(el("a.id", id), { href: `#${encodeURIComponent(id)}` });
const note = (text) => el("p.empty", text);
const titled = (title, content) => [el("h3", title), content];

function heading(board, candidate) {
  const parents = candidate.parents.map((index, n) => [n ? " and " : " from ", linkTo(board.candidates[index].id)]);
  return [
    el(
      "div.head",
      el("h2.id", candidate.id),
      el(`span.badge.${tone(candidate)}`, candidate.status ?? "pending"),
      candidate === board.best && el("span.badge.best", "best"),
      el("span.muted", candidate.origin, parents, candidate.run && ` in run ${candidate.run}`),
      candidate.score && el("strong.time", `${micros(candidate.score)} µs`),
    ),
    candidate.idea && el("p.statement", candidate.idea),
  ];
}

function duelOf(board, { duel, rival }) {
  if (!duel) return "None. Only a candidate that scores below the best gets a second run.";
  if (duel.verdict.status !== "ok") return `A second run in a fresh process ended as ${duel.verdict.status}.`;
  return [
    `${micros(duel.verdict.score_us)} µs in ${board.by_venue ? "a second submission" : "a fresh process on new seeds"}`,
    duel.best_us && [
      duel.won ? "; beat " : "; did not beat ",
      linkTo(rival),
      ` (${micros(duel.best_us)} µs) by more than the noise of ${(duel.noise * 100).toFixed(1)}%`,
    ],
    duel.sanitizer !== "skipped" && `; compute-sanitizer: ${duel.sanitizer}`,
  ];
}

function callOf({ model, usage }) {
  const tokens = usage.input_tokens !== null && `${whole(usage.input_tokens)} tokens in, ${whole(usage.output_tokens)} out`;
  return [model ?? "A reply given to tell", tokens, usage.cost !== null && dollars(usage.cost)].filter(Boolean).join(", ");
}

function shapeTable(board, shapes) {
  const row = (name, ours, baseline, floor, launch) =>
    [name, el("b", micros(ours)), micros(baseline), times(baseline / ours), micros(floor), percent(floor / ours), micros(launch)];
  const rows = shapes.map((s) => row(shapeLabel(s.shape), s.time_us, s.baseline_us, s.floor_us, s.launch_us));
  const overall = ["time_us", "baseline_us", "floor_us"].map((field) => aggregate(board, shapes, field));
  if (rows.length > 1) rows.push(row(el("b", board.ranking_name), ...overall));
  return table(["Shape", ">Ours µs", ">Baseline µs", ">Speed-up", ">Floor µs", ">Of floor", ">Launch µs"], rows);
}

const PANES = {
  Verdict(board, candidate, dossier) {
    const { verdict, shapes, call } = dossier;
    if (!verdict) return note("It has not been evaluated yet.");
    const calls = count(dossier.calls, "timed call");
    const verified = board.by_venue
      ? "By GPU MODE's own check, and timed by its clock"
      : `${count(board.tests, "test shape")}, and the output of each of ${calls}`;
    const facts = [
      ["Baseline", shapes[0]?.baseline_us && board.baseline],
      ["Verified", shapes.length && verified],
      ["Duel", (shapes.length || dossier.duel) && duelOf(board, dossier)],
      ["Model", call && callOf(call)],
      ["Found", `${duration(candidate.seconds)} into the search; its evaluation took ${verdict.seconds.toFixed(1)} s`],
    ];
    return [
      verdict.message && el(`pre.message.${tone(candidate)}`, verdict.message),
      shapes.length && shapeTable(board, shapes),
      el("dl", facts.map(([name, fact]) => fact && [el("dt", name), el("dd", fact)])),
      verdict.output.trim() && titled("What it printed", el("pre", verdict.output)),
    ];
  },
  Source: (board, candidate, { files }) => [...files].map(([name, text]) => titled(name, source(text))),
  async Diff(board, { parent }, { files }) {
    if (!parent) return note("It has no parent to compare with.");
    const before = (await dossierOf(board, parent)).files;
    const changed = [...new Set([...before.keys(), ...files.keys()])].filter((name) => before.get(name) !== files.get(name));
    if (!changed.length) return note("Its files are the same as its parent's.");
    return changed.map((name) => titled(`${name}, against ${parent.id}`, difference(before.get(name), files.get(name))));
  },
  Profile: (board, candidate, { profile }) =>
    profile.length ? el("pre", profile.join("\n")) : note("Only a candidate that was timed or compiled has a profile."),
  Prompt: (board, candidate, { prompt }) =>
    prompt.length ? prompt.map(({ role, content }) => titled(role, el("pre", content))) : note("No prompt is on record for it."),
  Reply: (board, candidate, { reply }) => (reply === null ? note("No reply is on record for it.") : el("pre", reply)),
};
