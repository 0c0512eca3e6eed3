// The circuit page's grid and prompt. Users' text only ever enters the page as textContent.
const byId = (id) => document.getElementById(id);
const { width, scores, chosen, places, rows, shares } = JSON.parse(byId("data").textContent);
const largest = Math.max(...scores.map(Math.abs)) || 1;
let head = scores.indexOf(Math.max(...scores));
let row = 0;

function add(parent, tag, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
}

const nameOf = (n) => `L${Math.floor(n / width)}H${n % width}`;
const tint = (colour, share) => `color-mix(in srgb, var(--${colour}) ${80 * share}%, Canvas)`;

function drawGrid() {
  const grid = byId("grid");
  const buttons = [];
  grid.style.gridTemplateColumns = `auto repeat(${width}, minmax(0.8rem, 1fr))`;
  for (let start = scores.length - width; start >= 0; start -= width) {
    add(grid, "span", start / width);
    for (let n = start; n < start + width; n++) {
      const button = (buttons[n] = add(grid, "button", chosen[n] ? "●" : ""));
      button.title = `${nameOf(n)}, score ${scores[n].toFixed(3)}${chosen[n] ? ", chosen" : ""}`;
      button.ariaLabel = button.title;
      const shade = Math.sqrt(Math.abs(scores[n]) / largest); // So that one head doesn't pale the rest.
      button.style.background = tint(scores[n] < 0 ? "rival" : "task", shade);
      button.onclick = () => show(n, row);
    }
  }
  for (let n = -1; n < width; n++) add(grid, "span", n < 0 || (width > 16 && n % 4) ? "" : n);
  grid.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: width, ArrowDown: -width }[event.key];
    if (!buttons[head + step]) return;
    event.preventDefault();
    show(head + step, row);
    buttons[head].focus();
  };
  return buttons;
}

function drawPrompt({ pieces, effects, weights }) {
  const prompt = byId("prompt");
  const scrolled = prompt.scrollTop;
  const own = [];
  for (let n = 0; n < weights[head].length; n += 2) own[weights[head][n]] = weights[head][n + 1];
  prompt.replaceChildren();
  let line = add(add(prompt, "div"), "code");
  let shot = null;
  let hasEnded = false;
  pieces.forEach(([text, place, number], n) => {
    // A demonstration's line ends at the first visible text after its answer.
    if (hasEnded && places[place] !== "answer" && text.trim()) {
      line = add(add(prompt, "div"), "code");
      hasEnded = false;
    }
    if (places[place] === "answer" && number !== shot) {
      const effect = effects[(shot = number)];
      add(line.parentNode, "output", `${effect < 0 ? "" : "+"}${effect.toFixed(2)}`);
      hasEnded = true;
    }
    const piece = add(line, "span", text.replaceAll("\n", "↵"));
    piece.title = `${places[place]}: ${(own[n] ?? 0) / 10}% of the attention`;
    if (own[n]) piece.style.background = tint("task", Math.sqrt(own[n] / weights[head][1]));
  });
  prompt.scrollTop = scrolled;
}

function show(newHead, newRow) {
  [head, row] = [newHead, (newRow + rows.length) % rows.length];
  buttons.forEach((button, n) => {
    button.ariaPressed = n === head;
    button.tabIndex = n === head ? 0 : -1;
  });
  const { prediction, answer, isRight } = rows[row];
  byId("head").textContent = `Where ${nameOf(head)} looks`;
  byId("row").textContent =
    `Row ${row + 1} of ${rows.length}: ICL answers “${prediction}”, ` +
    (isRight ? "which is right." : `but the answer is “${answer}”.`);
  byId("shares").replaceChildren();
  shares[row][head].forEach((share, n) => add(byId("shares"), "span", `${places[n]} ${share}%`));
  drawPrompt(rows[row]);
}

const buttons = drawGrid();
byId("previous").onclick = () => show(head, row - 1);
byId("next").onclick = () => show(head, row + 1);
show(head, row);
if (frameElement) {
  const fit = () => (frameElement.style.height = `${document.body.offsetHeight + 2}px`);
  new ResizeObserver(fit).observe(document.body);
}
