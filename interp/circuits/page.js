// The circuit page's grid and prompt. Users' text only ever enters the page as textContent.
const byId = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share) + 0}%`;
const visible = (text) => text.replaceAll("\n", "↵");
// The square root keeps one strong head, or one token, from paling all the rest.
const tint = (colour, share) =>
  `color-mix(in srgb, var(--${colour}) ${80 * Math.sqrt(share)}%, Canvas)`;

function add(parent, tag, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
}

function explore({ width, first, heads, places, rows }) {
  const largest = Math.max(...heads.score.map(Math.abs)) || 1;
  const nameOf = (n) => `L${Math.floor(n / width)}H${n % width}`;
  const shade = (score) => tint(score < 0 ? "rival" : "task", Math.abs(score) / largest);
  const buttons = [];
  let [head, row] = [first, 0];

  function drawGrid() {
    const grid = byId("grid");
    grid.style.gridTemplateColumns = `auto repeat(${width}, minmax(0, 1fr))`;
    for (let start = heads.score.length - width; start >= 0; start -= width) {
      add(grid, "span", start / width);
      for (let n = start; n < start + width; n++) {
        const mark = heads.chosen[n] ? "●" : heads.tested[n] ? "○" : "";
        const button = (buttons[n] = add(grid, "button", mark));
        const score = heads.score[n] === null ? "" : `, score ${heads.score[n].toFixed(3)}`;
        button.title = button.ariaLabel = nameOf(n) + score + (heads.chosen[n] ? ", chosen" : "");
        button.style.background = shade(heads.score[n]);
        button.onclick = () => choose(n);
      }
    }
    for (let n = -1; n < width; n++) add(grid, "span", n < 0 || (width > 16 && n % 4) ? "" : n);
    grid.onkeydown = (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: width, ArrowDown: -width }[event.key];
      if (!step || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      const column = (head % width) + (step % width);
      if (!buttons[head + step] || column < 0 || column >= width) return;
      show(head + step, row);
      buttons[head].focus();
    };
  }

  function drawLegends() {
    for (const share of byId("score-legend") ? [-0.1, 0, 0.1, 0.5, 1] : []) {
      const score = share * largest;
      add(byId("score-legend"), "span", score.toFixed(2)).style.background = shade(score);
    }
    for (const share of [0.01, 0.1, 0.5, 1]) {
      add(byId("attention-legend"), "span", percent(share)).style.background = tint("task", share);
    }
  }

  function drawFacts({ pieces, weights, shares }) {
    const facts = byId("facts");
    const fact = (name, text) => add(facts, "dt", name) && add(facts, "dd", text);
    facts.replaceChildren();
    if (heads.score[head] !== null) fact("Score", heads.score[head].toFixed(3));
    if (heads.chosen[head]) {
      const tokens = heads.writes[head]?.map((token) => `“${visible(token)}”`);
      fact("Alone", `It closes ${percent(heads.alone[head])} of the task's gap.`);
      fact("Without it", `The circuit's other heads close ${percent(heads.without[head])}.`);
      if (tokens) fact("Writes", tokens.join(", ") || "It promotes no token by more than noise does.");
    }
    const used = places.map((place, n) => [place, shares[head][n]]).filter(([, share]) => share);
    fact("Looks at", used.map(([place, share]) => `${place} ${share}%`).join(", "));
    const top = [0, 2, 4].filter((n) => n < weights[head].length);
    const named = (n) => `“${visible(pieces[weights[head][n]][0])}” ${weights[head][n + 1] / 10}%`;
    fact("Most of all", top.map(named).join(", "));
  }

  function drawPrompt({ pieces, effects, weights }) {
    const [prompt, query] = [byId("prompt"), byId("query")];
    const own = [];
    for (let n = 0; n < weights[head].length; n += 2) own[weights[head][n]] = weights[head][n + 1];
    prompt.replaceChildren();
    query.replaceChildren();
    let line, lineKey, strongest;
    pieces.forEach(([text, place, shot], n) => {
      const key = places[place] === "query" ? "query" : shot;
      if (key !== lineKey) {
        const holder = add(key === "query" ? query : prompt, "div");
        [holder.className, line, lineKey] = ["line", add(holder, "code"), key];
        const effect = shot === null ? undefined : effects[shot];
        if (key === "query") add(holder, "span", "the query");
        else if (effect !== undefined) add(holder, "output", (effect < 0 ? "" : "+") + effect.toFixed(2));
      }
      const piece = add(line, "span", visible(text));
      // A long prompt's smallest weights aren't kept, so those tokens are given no figure.
      piece.title = places[place] + (own[n] ? `: ${own[n] / 10}% of the attention` : "");
      if (own[n]) piece.style.background = tint("task", own[n] / 1000);
      if (n === weights[head][0]) strongest = piece;
    });
    if (prompt.contains(strongest)) prompt.scrollTop = strongest.offsetTop - prompt.clientHeight / 2;
  }

  function show(newHead, newRow) {
    [head, row] = [newHead, (newRow + rows.length) % rows.length];
    buttons.forEach((button, n) => {
      button.ariaPressed = n === head;
      button.tabIndex = n === head ? 0 : -1;
    });
    const { prediction, answer } = rows[row];
    byId("head").textContent = nameOf(head) + (heads.chosen[head] ? ", in the circuit" : "");
    byId("row").textContent =
      `Row ${row + 1} of ${rows.length}: the model answers “${prediction}”.` +
      (answer === null || answer === prediction ? "" : ` The row's answer is “${answer}”.`);
    drawFacts(rows[row]);
    drawPrompt(rows[row]);
  }

  function choose(n) {
    show(n, row);
    byId("facts").scrollIntoView({ block: "nearest" });
    byId("head").scrollIntoView({ block: "nearest" });
  }

  drawGrid();
  drawLegends();
  for (const chip of document.querySelectorAll("[data-head]")) {
    chip.onclick = () => choose(Number(chip.dataset.head));
  }
  byId("previous").onclick = () => show(head, row - 1);
  byId("next").onclick = () => show(head, row + 1);
  show(head, row);
}

const data = JSON.parse(byId("data").textContent);
if (data) explore(data);
if (frameElement) {
  const fit = () => (frameElement.style.height = `${document.body.offsetHeight + 2}px`);
  new ResizeObserver(fit).observe(document.body);
}
