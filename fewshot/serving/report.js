// Labelling on the page. Users' text is only ever set as text, and never parsed as HTML.
"use strict";
const about = document.body.dataset;
const cards = [...document.querySelectorAll(".card[data-row]")];
const status = document.getElementById("status");
const download = document.getElementById("download");
let labels = {};
let kept = true;
try {
  labels = JSON.parse(localStorage.getItem(about.storageKey)) || {};
} catch {
  kept = false;
}

function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

function show() {
  for (const card of cards) {
    const label = labels[card.dataset.key];
    const buttons = [...card.querySelectorAll(".choices button")];
    card.classList.toggle("done", label !== undefined);
    for (const button of buttons) button.setAttribute("aria-pressed", button.value === label);
    card.querySelector("input").value = label === undefined || buttons.some((b) => b.value === label) ? "" : label;
  }
  const count = rows().length;
  status.textContent = `${count} labelled` + (kept ? "" : ". This browser will not keep them: download before you leave.");
  download.disabled = !count;
}

function setLabel(card, label) {
  if (label) labels[card.dataset.key] = label;
  else delete labels[card.dataset.key];
  try {
    localStorage.setItem(about.storageKey, JSON.stringify(labels));
  } catch {
    kept = false;
  }
  show();
}

function moveOn(card, step) {
  const shown = cards.filter((other) => !other.closest("details:not([open])"));
  shown[shown.indexOf(card) + step]?.focus();
}

// An input may have several cards. The first says why it was offered.
function rows() {
  const first = new Map([...cards].reverse().map((card) => [card.dataset.key, card]));
  return cards
    .filter((card) => first.get(card.dataset.key) === card && card.dataset.key in labels)
    .map((card) => ({ ...JSON.parse(card.dataset.row), label: labels[card.dataset.key] }));
}

// As in the command's own tables, a ' keeps a spreadsheet from running a cell as a formula.
function quoted(text) {
  const isFormula = /^(\s*[=+\-@].|[\t\r])/s.test(text) && !/^[-+](\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(text);
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

function table() {
  const all = rows();
  const columns = [...new Set(all.flatMap((row) => Object.keys(row.cells)))];
  const lines = all.map((row) => [...columns.map((name) => row.cells[name] ?? ""), row.label, row.reason]);
  lines.unshift([...columns, about.labelColumn, about.reasonColumn]);
  return "\ufeff" + lines.map((line) => line.map(quoted).join(",") + "\r\n").join("");
}

for (const card of cards) {
  const buttons = [...card.querySelectorAll(".choices li")].map((item, place) => {
    const button = element("button", { type: "button", value: item.dataset.class, tabIndex: -1 });
    button.append(element("kbd", { textContent: place + 1 }), " ", ...item.childNodes);
    button.onclick = () => setLabel(card, labels[card.dataset.key] === button.value ? "" : button.value);
    item.append(button);
    return button;
  });
  const other = element("input", { placeholder: "another class", ariaLabel: "Another class" });
  other.setAttribute("list", "classes");
  other.onchange = () => setLabel(card, other.value.trim());
  card.querySelector("figcaption").append(other);
  card.tabIndex = 0;
  card.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.target === other) {
      if (event.key !== "Enter") return;
      if (other.value.trim()) setLabel(card, other.value.trim());
      moveOn(card, 1);
    } else if (/^\d$/.test(event.key) && buttons[event.key - 1]) {
      setLabel(card, buttons[event.key - 1].value);
      moveOn(card, 1);
    } else if (event.key === "ArrowRight" || event.key === "ArrowLeft") moveOn(card, event.key === "ArrowRight" ? 1 : -1);
    else if (event.key === "Backspace" || event.key === "Delete") setLabel(card, "");
    else if (event.key === "d") download.click();
    else return;
    event.preventDefault();
  };
}

download.onclick = () => {
  const href = URL.createObjectURL(new Blob([table()], { type: "text/csv" }));
  element("a", { href, download: about.download }).click();
};
addEventListener("storage", (event) => {
  if (event.key === about.storageKey) labels = JSON.parse(event.newValue) || {};
  show();
});
document.getElementById("bar").hidden = !cards.length;
show();
