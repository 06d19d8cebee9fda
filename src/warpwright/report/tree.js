// The lineage, drawn like a commit graph: a line runs straight down, and its other children branch off beside it.
// Only the rows in sight exist as elements.

const ROW = 30, LANE = 14;
const PASSING = ["ok", "checked", "compiled"];
const tone = ({ status }) => (status === null ? "pending" : PASSING.includes(status) ? "pass" : "fail");

/** Give each candidate its `parent`, `gain`, `next` on its line and `branches`; return the roots. */
function link(candidates, best) {
  for (const candidate of candidates) {
    const parent = candidates[candidate.parents[0]];
    const earlier = parent && (parent.score ?? parent.earlier);
    Object.assign(candidate, { parent, earlier, gain: candidate.score && earlier / candidate.score, size: 1, children: [] });
    parent?.children.push(candidate);
  }
  for (let step = best; step; step = step.parent) step.main = true;
  for (const candidate of candidates.toReversed()) {
    if (candidate.parent) candidate.parent.size += candidate.size;
    // Following the largest child keeps the number of lanes logarithmic.
    const largest = () => candidate.children.reduce((a, b) => (b.size > a.size ? b : a), candidate.children[0]);
    candidate.next = candidate.main ? candidate.children.find((child) => child.main) : largest();
    candidate.branches = candidate.children.filter((child) => child !== candidate.next);
    candidate.aside = candidate.size - 1 - (candidate.next?.size ?? 0);
  }
  return candidates.filter((candidate) => !candidate.parent);
}

/** `through` has, for each lane left of a row's own, whether a line passes, and whether that is the best's. */
function rowsOf(roots, isOpen) {
  const rows = [];
  function line(head, through) {
    for (let candidate = head; candidate; candidate = candidate.next) {
      const branches = isOpen(candidate) ? candidate.branches : [];
      const onward = candidate.next && (candidate.next.main ? "main" : "side");
      rows.push({ candidate, through, first: candidate === head, onward: onward ?? (branches.length && "side") });
      branches.forEach((branch, index) => line(branch, [...through, onward ?? (index < branches.length - 1 && "side")]));
    }
  }
  for (const root of roots) line(root, []);
  return rows;
}

function rails({ candidate, through, first, onward }) {
  const svg = (tag, attributes) => {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    return element;
  };
  const centre = (lane) => LANE * lane + 8, x = centre(through.length), middle = ROW / 2;
  const paths = through.map((kind, lane) => [kind, `M${centre(lane)} 0V${ROW}`]);
  if (!first) paths.push([candidate.main ? "main" : "side", `M${x} 0V${middle}`]);
  else if (through.length) paths.unshift(["side", `M${x - LANE} 0Q${x - LANE} ${middle} ${x} ${middle}`]);
  paths.push([onward, `M${x} ${middle}V${ROW}`]);
  return fill(
    svg("svg", { width: x + 8, height: ROW }),
    paths.map(([kind, d]) => kind && svg("path", { class: kind, d })),
    svg("circle", { cx: x, cy: middle, r: candidate.won ? 5 : 3.5, class: candidate.won ? "won" : tone(candidate) }),
  );
}

class Tree {
  #toggled = new Set(); // the IDs whose branches are not as the scope has them
  #rows = [];
  #scope;
  #board;
  #selected;
  #select;

  constructor(select) {
    this.#select = select;
    $("tree").onscroll = () => this.#paint();
    $("filter").oninput = () => (this.#layOut(), ($("tree").scrollTop = 0));
    $("tree").onkeydown = (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key], row = this.#rows[this.#position() + step];
      if (step) event.preventDefault();
      if (row) select(row.candidate);
    };
    new ResizeObserver(() => this.#paint()).observe($("tree"));
  }

  show(board) {
    if (board.id !== this.#board?.id) this.#scope = board.best && board.candidates.length > 300 ? "Main lines" : "All";
    this.#board = board;
    this.#layOut();
  }

  /** Mark a candidate; with `reveal`, also unfold its ancestors and scroll to it. */
  mark(candidate, reveal) {
    this.#selected = candidate;
    if (!reveal) return this.#paint();
    for (let step = candidate; step.parent; step = step.parent)
      if (step.parent.next !== step && !this.#isOpen(step.parent)) this.#toggle(step.parent);
    this.#layOut();
    const tree = $("tree"), top = this.#position() * ROW;
    if (top >= 0 && (top < tree.scrollTop || top + ROW > tree.scrollTop + tree.clientHeight))
      tree.scrollTop = top - Math.round((0.7 * tree.clientHeight) / ROW) * ROW;
    this.#paint();
  }

  #position = () => this.#rows.findIndex((row) => row.candidate === this.#selected);
  #isOpen = (candidate) => (this.#scope === "All") !== this.#toggled.has(candidate.id);
  #toggle = (candidate) => this.#toggled.delete(candidate.id) || this.#toggled.add(candidate.id);

  #layOut() {
    const words = $("filter").value.trim().toLowerCase(), { candidates, roots } = this.#board;
    const matches = (c) => `${c.id} ${c.status ?? "pending"} ${c.origin} ${c.idea}`.toLowerCase().includes(words);
    const ranked = this.#scope === "Fastest";
    if (words || ranked) {
      const found = candidates.filter(matches);
      if (ranked) found.sort((a, b) => (a.score ?? Number.MAX_VALUE) - (b.score ?? Number.MAX_VALUE));
      this.#rows = found.map((candidate) => ({ candidate, through: [], first: true, flat: true }));
    } else this.#rows = rowsOf(roots, this.#isOpen);
    choices($("scope"), ["Main lines", "All", "Fastest"], this.#scope, (scope) => {
      this.#scope = scope;
      this.#toggled.clear();
      this.#layOut();
      if (this.#selected) this.mark(this.#selected, true);
    });
    $("rows").style.height = `${this.#rows.length * ROW}px`;
    this.#paint();
  }

  #paint() {
    const first = Math.max(0, Math.floor($("tree").scrollTop / ROW) - 10);
    const shown = this.#rows.slice(first, first + Math.ceil($("tree").clientHeight / ROW) + 20);
    $("rows").style.paddingTop = `${Math.min(first, this.#rows.length) * ROW}px`;
    fill($("rows"), this.#rows.length ? shown.map((row) => this.#element(row)) : el("p.empty", "No candidates."));
  }

  #element(row) {
    const { candidate } = row;
    const fold = (event) => (event.stopPropagation(), this.#toggle(candidate), this.#layOut());
    const element = el(
      `div.row.${tone(candidate)}`,
      rails(row),
      el("span.origin", candidate.origin),
      el("span.idea", candidate.idea || candidate.id),
      candidate === this.#board.best && el("span.badge.best", "best"),
      !row.flat && candidate.aside && button("button.fold", this.#isOpen(candidate) ? "−" : `+${whole(candidate.aside)}`, fold),
      el(candidate.gain > 1.005 ? "span.gain.better" : "span.gain", times(candidate.gain)),
      el("span.score", candidate.score ? `${micros(candidate.score)} µs` : (candidate.status ?? "pending").replace("_", " ")),
    );
    element.dataset.id = candidate.id;
    const about = { role: "option", ariaSelected: String(candidate === this.#selected), title: plain(candidate.idea) };
    return Object.assign(element, about, { onclick: () => this.#select(candidate) });
  }
}
