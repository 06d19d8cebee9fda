// Figures, code and differences as elements. Strings only ever become text nodes.

const $ = (id) => document.getElementById(id);

// Control characters but tab and newline, and those that reorder text, are spelled out.
const plain = (text) =>
  String(text).replace(
    /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g,
    (character) => "\\u" + character.charCodeAt(0).toString(16).padStart(4, "0"),
  );

/** `el("td.right", "text", child, [more])`; children that are null, false or empty are left out. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return fill(element, children);
}

function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) element.append(child instanceof Node ? child : plain(child));
  return element;
}

function button(selector, label, onclick) {
  return Object.assign(el(selector, label), { onclick });
}

function choices(element, labels, chosen, choose) {
  fill(element, labels.map((label) => button(label === chosen ? "button.chosen" : "button", label, () => choose(label))));
}

/** A heading that starts with > marks a column that is aligned right. */
function table(headings, rows) {
  const cell = (tag, content, column) => el(headings[column].startsWith(">") ? `${tag}.right` : tag, content);
  return el(
    "table",
    el("tr", headings.map((heading, column) => cell("th", heading.replace(">", ""), column))),
    rows.map((row) => el("tr", row.map((content, column) => cell("td", content, column)))),
  );
}

const formats = [0, 1, 2, 3, 4].map(
  (digits) => new Intl.NumberFormat("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits }),
);
const whole = (value) => formats[0].format(value);
const micros = (value) => (value ? formats[value < 100 ? 2 : value < 1000 ? 1 : 0].format(value) : "");
const times = (ratio) => (ratio ? `${formats[ratio < 10 ? 2 : ratio < 100 ? 1 : 0].format(ratio)}×` : "");
const percent = (share) => (share ? `${formats[share < 0.01 ? 2 : 0].format(share * 100)}%` : "");
const dollars = (cost) => (cost === null ? "unknown" : `$${formats[cost > 0 && cost < 0.1 ? 4 : 2].format(cost)}`);
const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const date = (seconds) => new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
const shapeLabel = (shape) => Object.entries(shape).map((entry) => entry.join("=")).join(" ");

function duration(seconds) {
  const total = Math.round(seconds);
  const [hours, minutes] = [Math.floor(total / 3600), Math.floor(total / 60) % 60];
  return hours ? `${hours} h ${minutes} min` : minutes ? `${minutes} min ${total % 60} s` : `${total} s`;
}

// A candidate is Python with C++ in its strings, so one line-by-line pass knows both and leaves triple quotes open.
const DIRECTIVES = "define|include|pragma|if|ifdef|ifndef|else|elif|endif|undef";
const KEYWORDS =
  "and|as|asm|assert|auto|bool|break|case|char|class|const|constexpr|continue|def|do|double|elif|else|extern|float|for|" +
  "from|global|if|import|in|inline|int|is|lambda|long|not|or|raise|return|short|sizeof|static|struct|switch|template|" +
  "typedef|typename|unsigned|using|void|volatile|while|with|None|True|False|__[a-z]+__";
const TOKEN = new RegExp(
  `(?<keyword>#(?:${DIRECTIVES})\\b|\\b(?:${KEYWORDS})\\b)|(?<comment>#.*|(?:^\\s*|(?<=\\s\\s|[;{,] ))//.*)` +
    `|(?<string>"""|"[^"]*")|(?<number>\\b\\d[\\w.]*)`,
  "g",
);

function coloured(line) {
  if (line.length > 500) return line;
  const parts = [];
  let end = 0;
  for (const match of line.matchAll(TOKEN)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    parts.push(line.slice(end, match.index), el(`span.${kind}`, match[0]));
    end = match.index + match[0].length;
  }
  return [parts, line.slice(end)];
}

const linesOf = (text) => (text ? text.replace(/\n$/, "").split("\n") : []);

/** For each line, whether it lies in a docstring: triple quotes that open at the start of a line. */
function docstrings(lines) {
  let open = false, prose = false;
  return lines.map((line) => {
    if (!open) prose = /^\s*r?"""/.test(line);
    if (line.split('"""').length % 2 === 0) open = !open;
    return prose;
  });
}

function codeLine(kind, number, text, prose) {
  const line = el(`div.line.${kind}`, prose ? el("span.comment", text) : coloured(text), "\n");
  line.dataset.number = number;
  return line;
}

function source(text) {
  const lines = linesOf(text), prose = docstrings(lines);
  return el("div.code", lines.map((line, index) => codeLine("same", index + 1, line, prose[index])));
}

/** A longest common subsequence, as [kind, line] pairs. Where the table would be huge, all of the middle differs. */
function changes(before, after) {
  let head = 0, tail = 0;
  const shorter = Math.min(before.length, after.length);
  while (head < shorter && before[head] === after[head]) head++;
  while (head + tail < shorter && before.at(-1 - tail) === after.at(-1 - tail)) tail++;
  const a = before.slice(head, before.length - tail), b = after.slice(head, after.length - tail);
  const marked = (kind, lines) => lines.map((line) => [kind, line]);
  const result = marked("same", before.slice(0, head));
  let i = 0, j = 0;
  if (a.length * b.length < 25e6) {
    const common = Array.from({ length: a.length + 1 }, () => new Uint16Array(b.length + 1));
    for (let x = a.length - 1; x >= 0; x--)
      for (let y = b.length - 1; y >= 0; y--)
        common[x][y] = a[x] === b[y] ? common[x + 1][y + 1] + 1 : Math.max(common[x + 1][y], common[x][y + 1]);
    while (i < a.length && j < b.length) {
      if (a[i] === b[j]) result.push(["same", a[i++]]), j++;
      else result.push(common[i + 1][j] >= common[i][j + 1] ? ["removed", a[i++]] : ["added", b[j++]]);
    }
  }
  return result.concat(marked("removed", a.slice(i)), marked("added", b.slice(j)), marked("same", after.slice(after.length - tail)));
}

function difference(before, after) {
  const all = changes(linesOf(before), linesOf(after)), shown = [];
  const [oldProse, newProse] = [before, after].map((text) => docstrings(linesOf(text)));
  let oldNumber = 0, number = 0, skipped = 0;
  const flush = () => {
    if (skipped) shown.push(el("div.gap", count(skipped, "unchanged line")));
    skipped = 0;
  };
  all.forEach(([kind, line], index) => {
    if (kind !== "added") oldNumber++;
    if (kind !== "removed") number++;
    if (all.slice(Math.max(0, index - 3), index + 4).every(([near]) => near === "same")) return void skipped++;
    flush();
    shown.push(kind === "removed" ? codeLine(kind, "", line, oldProse[oldNumber - 1]) : codeLine(kind, number, line, newProse[number - 1]));
  });
  flush();
  return el("div.code", shown);
}
