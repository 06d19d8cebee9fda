// The page's state: the board, the candidate and the tab that are shown, and news from a search that is followed.

const NONCE = document.currentScript.nonce;
const view = { state: null, board: null, selected: null, tab: "Verdict", axis: "Time", turn: 0 };
const tree = new Tree(choose);

/** From payload.py's rows to linked objects. */
function prepare(board) {
  const candidates = board.candidates.map(([id, parents, status, score, origin, idea, run, seconds, tokens, cost], index) => (
    { index, id, parents, status, score, origin, idea, run, seconds, tokens, cost }
  ));
  const winners = board.winners.map((index) => candidates[index]).filter((winner) => winner.score), best = winners.at(-1);
  for (const winner of winners) winner.won = true;
  const byId = new Map(candidates.map((candidate) => [candidate.id, candidate]));
  return { ...board, candidates, winners, best, byId, roots: link(candidates, best), opened: [] };
}

/** The baseline and the floor that were measured beside the best. */
async function yardstickOf(board) {
  const timed = board.best ?? board.candidates.find((candidate) => candidate.score);
  const shapes = timed ? (await dossierOf(board, timed)).shapes : [];
  return { baseline: aggregate(board, shapes, "baseline_us"), floor: aggregate(board, shapes, "floor_us") };
}

function figures({ best, candidates, runs }, { baseline, floor }) {
  const figure = (name, value, unit, below) =>
    el("div.card.figure", el("p.muted", name), el("p.value", value || "–", value && el("small", unit)), el("p.muted", below));
  const sum = (of) => runs.reduce((total, run) => total + of(run), 0);
  const [calls, tokens] = [sum((run) => run.spend.calls), sum((run) => run.spend.tokens)];
  const priced = runs.every((run) => run.spend.cost !== null), failed = candidates.filter((c) => tone(c) === "fail").length;
  const time = duration(runs.length ? sum((run) => run.elapsed_s) : (candidates.at(-1)?.seconds ?? 0));
  let first, steps = -1;
  for (let step = best; step; step = step.parent, steps++) if (step.score) first = step;
  return [
    figure("Best", micros(best?.score), " µs", best ? linkTo(best.id) : "none is timed and confirmed"),
    figure("Against the baseline", best && times(baseline / best.score), "", baseline && `${micros(baseline)} µs`),
    figure("Of the floor's speed", best && percent(floor / best.score), "", floor && `${micros(floor)} µs`),
    figure("Against its start", best && times(first.score / best.score), "", best && `${micros(first.score)} µs, ${count(steps, "step")} back`),
    figure("Candidates", whole(candidates.length), "", `${whole(candidates.filter((c) => tone(c) === "pass").length)} passed, ${whole(failed)} failed`),
    calls && priced
      ? figure("Spent", dollars(sum((run) => run.spend.cost)), "", `${count(calls, "call")}, ${time}`)
      : figure("Spent", time, "", count(calls, "model call") + (tokens ? `, ${count(tokens, "token")}` : "")),
  ];
}

function runTable(board) {
  const rows = board.runs.map((run) => [
    String(run.id),
    date(run.started_at),
    duration(run.elapsed_s),
    ...[run.spend.candidates, run.spend.calls, run.spend.tokens].map(whole),
    dollars(run.spend.cost),
    run.best && [linkTo(run.best), ` ${micros(run.score_us)} µs`],
    run.ending ?? (run.running ? "Running." : "Killed."),
  ]);
  const headings = ["Run", "Started", ">Time", ">Candidates", ">Calls", ">Tokens", ">Cost", "Best", "Ending"];
  return [el("div.head", el("h2", "Runs")), table(headings, rows)];
}

/** Draw all that `view` says. `moved` is false for news, which leave the reader's place alone. */
async function render(moved) {
  const turn = ++view.turn, { board, selected } = view, { hardware } = board;
  const [yardstick, dossier] = await Promise.all([yardstickOf(board), selected && dossierOf(board, selected)]);
  const pane = selected && (await PANES[view.tab](board, selected, dossier));
  if (turn !== view.turn) return;

  document.title = plain(`${board.problem} on ${hardware.name} · Warpwright`);
  fill($("title"), board.problem);
  const timing = hardware.present ? `${board.data} data · ${board.timer} timer` : "compiled only";
  fill($("subtitle"), `${hardware.name} · ${hardware.arch} · ${timing}`);
  fill($("written"), view.state.feed && el("span.badge.best", "live"), ` Written ${date(view.state.written_at)}`);
  $("boards").value = board.id;
  fill($("figures"), figures(board, yardstick));
  fill($("runs"), runTable(board)).hidden = !board.runs.length;

  tree.show(board);
  if (selected) tree.mark(selected, moved);
  fill($("heading"), selected && heading(board, selected));
  choices($("tabs"), selected ? Object.keys(PANES) : [], view.tab, (tab) => ((view.tab = tab), render(false)));
  const shown = [selected?.id, selected?.status, view.tab, Boolean(dossier?.duel)].join(" ");
  if ($("pane").dataset.shown !== shown) fill($("pane"), pane).scrollTo(0, 0);
  $("pane").dataset.shown = shown;

  const axes = axesOf(board), axis = axes.includes(view.axis) ? view.axis : "Time";
  choices($("axes"), axes, axis, (name) => ((view.axis = name), render(false)));
  fill($("shapes-of"), selected && el("span.id", selected.id));
  await loadPlotly();
  if (turn !== view.turn) return;
  await Promise.all([drawProgress(board, axis, selected, yardstick), drawShapes(dossier?.shapes ?? [])]);
  $("progress").removeAllListeners("plotly_click");
  $("progress").on("plotly_click", ({ points }) => choose(board.candidates[points[0].customdata]));
  document.body.dataset.drawn = shown;
}

const runScript = (properties) => document.head.appendChild(Object.assign(document.createElement("script"), { nonce: NONCE }, properties));

/** Plotly takes longer to start than all the rest, so the rest is painted first. */
async function loadPlotly() {
  if (!window.Plotly) await new Promise((resolve) => setTimeout(resolve, 50));
  if (!window.Plotly) runScript({ text: $("plotly").textContent });
}

function choose(candidate) {
  location.hash = candidate.id;
}

/** The address names the candidate, so that the back button and a reload work. Without one, the best is shown. */
function navigate(moved) {
  const id = location.hash.slice(1), { boards } = view.state;
  const named = boards.find((board) => board.id === id || board.byId.has(id));
  view.board = named ?? boards.find((board) => board.id === view.board?.id) ?? boards.find((b) => b.candidates.length) ?? boards[0];
  view.selected = view.board.byId.get(id) ?? view.board.best ?? view.board.candidates.at(-1);
  return render(moved);
}

/** Called with the page's own data, and then by each script that a follower writes beside the page. */
async function receive(state) {
  if (view.state && state.written_at <= view.state.written_at) return;
  const first = !view.state;
  view.state = { ...state, boards: state.boards.map(prepare) };
  const name = (b) => `${b.problem} (version ${b.version.slice(0, 8)}) on ${b.hardware.name}, ${b.data} data`;
  fill($("boards"), state.boards.map((board) => Object.assign(el("option", name(board)), { value: board.id })));
  $("boards").hidden = state.boards.length < 2;
  await navigate(first);
}

// A page that was opened as a file cannot fetch one, but it can load a script.
function poll() {
  const script = runScript({ src: `${encodeURIComponent(view.state.feed)}?${Date.now()}` });
  script.onload = () => (script.remove(), setTimeout(poll, view.state.pause * 1000));
  script.onerror = () => {
    // The follower has ended, and its last word is in the page's own file. One reload fetches it.
    if (history.state?.reloaded !== view.state.written_at) {
      history.replaceState({ reloaded: view.state.written_at }, "");
      return location.reload();
    }
    view.state.feed = null;
    render(false);
  };
}

onhashchange = () => navigate(true);
$("boards").onchange = (event) => (location.hash = event.target.value);
matchMedia("(prefers-color-scheme: dark)").onchange = () => render(false);
receive(JSON.parse($("state").textContent)).then(() => {
  if (view.state.feed) poll();
});
