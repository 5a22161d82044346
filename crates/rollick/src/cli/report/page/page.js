"use strict";

// A file's text reaches the page only through `textContent`.
function element(name, text) {
  return Object.assign(document.createElement(name), { textContent: text ?? "" });
}

const spellings = JSON.parse(document.body.dataset.spellings);
const tip = document.getElementById("tip");

function choiceRow([, spelling, logprob], isSampled) {
  const row = element("div");
  const chance = 100 * Math.exp(logprob);
  row.style.setProperty("--chance", `${chance}%`);
  row.classList.toggle("sampled", isSampled);
  row.append(
    element("span", JSON.stringify(spellings[spelling])),
    element("span", chance < 0.1 ? "<0.1%" : `${chance.toFixed(1)}%`),
    element("span", logprob.toFixed(3)),
  );
  return row;
}

function describe(token) {
  const numbers = token.dataset.t.split(" ").map(Number);
  const [sampled, ...choices] = Array.from({ length: numbers.length / 3 }, (_, at) =>
    numbers.slice(3 * at, 3 * at + 3),
  );
  const stretch = token.parentElement;
  const position = Number(stretch.dataset.start) + [...stretch.children].indexOf(token);
  const facts = [`token ${position}`, `id ${sampled[0]}`];
  if ("version" in stretch.dataset) facts.push(`weights ${stretch.dataset.version}`);
  if ("e" in token.dataset) facts.push(`entropy ${token.dataset.e}`);
  if (token.classList.contains("forced")) facts.push("forced");
  const isSampled = ([id]) => id === sampled[0];
  if (!choices.some(isSampled)) choices.push(sampled);
  const rows = choices.map((choice) => choiceRow(choice, isSampled(choice)));
  tip.replaceChildren(element("p", facts.join(" · ")), ...rows);
}

document.addEventListener("pointerover", ({ target, clientX, clientY }) => {
  tip.hidden = !target.matches(".tokens i");
  if (tip.hidden) return;
  describe(target);
  const { clientWidth, clientHeight } = document.documentElement;
  const left = Math.min(clientX - 20, clientWidth - tip.offsetWidth - 8);
  const fitsBelow = clientY + 18 + tip.offsetHeight < clientHeight;
  tip.style.left = `${Math.max(8, left)}px`;
  tip.style.top = `${fitsBelow ? clientY + 18 : clientY - 18 - tip.offsetHeight}px`;
});

const buttons = [...document.querySelectorAll("nav button")];
const search = document.querySelector("nav input");
const groups = [...document.querySelectorAll(".group")];

function filter() {
  const tag = buttons.find((button) => button.ariaPressed === "true").value;
  const words = search.value.toLowerCase();
  const hasWords = (part) => part.textContent.toLowerCase().includes(words);
  for (const group of groups) {
    const hasTag = !tag || group.dataset.tags.split(",").includes(tag);
    group.hidden = !(hasTag && [...group.querySelectorAll(".tokens, .text, code")].some(hasWords));
  }
  document.getElementById("none").hidden = groups.some((group) => !group.hidden);
}

for (const button of buttons) {
  button.addEventListener("click", () => {
    for (const other of buttons) other.ariaPressed = String(other === button);
    filter();
  });
}
search.addEventListener("input", filter);
