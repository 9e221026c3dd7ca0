// Marking images as in, out or drop, and saving the marks as reviews.csv.
// The browser keeps the marks for each store, so they outlast a reload and a rewritten page.
const bar = document.querySelector("#review");
const tiles = [...document.querySelectorAll(".tile[data-file]")];
const KEYS = { i: "in", o: "out", d: "drop", a: "accept", u: "undo" };
let marks = {};

// A page may be passed on, so it holds only paths that start at its own folder.
function wholePath(file) {
  if (location.protocol !== "file:" || file.includes("://")) return file;
  const parts = decodeURIComponent(location.pathname).split("/").slice(0, -1);
  for (const part of file.split("/")) {
    if (part !== "..") parts.push(part);
    else if (parts.length > 1) parts.pop();
  }
  return parts.join("/");
}

const keyOf = (tile) => JSON.stringify([wholePath(tile.dataset.file), tile.dataset.digest]);
const tilesOf = (group) => tiles.filter((tile) => group.contains(tile));

function load() {
  try {
    marks = JSON.parse(localStorage.getItem(bar.dataset.key)) ?? {};
  } catch {
    bar.querySelector(".unkept").hidden = false;
  }
  show();
}

function store() {
  try {
    localStorage.setItem(bar.dataset.key, JSON.stringify(marks));
  } catch {
    bar.querySelector(".unkept").hidden = false;
  }
  show();
}

function show() {
  for (const tile of tiles) {
    const { verdict = "", label = "" } = marks[keyOf(tile)] ?? {};
    tile.dataset.verdict = verdict;
    for (const button of tile.querySelectorAll("button")) {
      button.setAttribute("aria-pressed", button.value === verdict);
    }
    const field = tile.querySelector("input");
    if (field) field.value = label;
  }
  const count = Object.keys(marks).length;
  bar.querySelector("output").value = `${count} marked`;
  for (const button of bar.querySelectorAll("button")) button.disabled = !count;
}

function mark(chosen, action, label) {
  if (action === "keep first") return mark(chosen.filter((tile) => tile.previousElementSibling.matches(".tile")), "drop");
  for (const tile of chosen) {
    const key = keyOf(tile);
    if (action === "undo") delete marks[key];
    else if (action === "in") marks[key] = { verdict: "in", label: label ?? marks[key]?.label ?? "" };
    else if (action !== "accept") marks[key] = { verdict: action };
    else if (tile.dataset.suggested) marks[key] = { verdict: "in", label: tile.dataset.suggested };
  }
  store();
}

// A second click on an image's own verdict undoes it.
function controls(chosen, actions, title) {
  const box = document.createElement("div");
  box.className = "marks";
  box.append(title);
  for (const action of actions) {
    const button = Object.assign(document.createElement("button"), { value: action, textContent: action });
    button.tabIndex = title ? 0 : -1;
    let undoes = false; // decided before the click, since leaving the field of the class marks the image too
    button.onpointerdown = () => {
      undoes = button.getAttribute("aria-pressed") === "true" && !document.activeElement.matches("input");
    };
    button.onclick = () => mark(chosen, undoes ? "undo" : action);
    box.append(button);
  }
  if (document.querySelector("#class-names") && actions.includes("in")) {
    const field = Object.assign(document.createElement("input"), { placeholder: "class", ariaLabel: "class" });
    field.setAttribute("list", "class-names");
    field.tabIndex = title ? 0 : -1;
    field.onchange = () => mark(chosen, "in", field.value.trim());
    field.onkeydown = (event) => {
      if (event.key === "Enter") field.closest(".tile")?.focus();
    };
    box.append(field);
  }
  return box;
}

function actionsFor(chosen) {
  return [...(chosen.some((tile) => tile.dataset.suggested) ? ["accept"] : []), "in", "out", "drop"];
}

function step(tile, by) {
  const visible = tiles.filter((other) => other.checkVisibility());
  visible[visible.indexOf(tile) + by]?.focus();
}

function onKey(event) {
  const tile = event.currentTarget;
  if (event.target.matches("input") || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  if (key in KEYS && event.shiftKey) mark(tilesOf(tile.closest(".group") ?? tile), KEYS[key]);
  else if (key in KEYS) {
    mark([tile], KEYS[key]);
    step(tile, 1);
  } else if (key === "c") tile.querySelector("input")?.focus();
  else if (key === "arrowright" || key === "arrowleft") step(tile, key === "arrowright" ? 1 : -1);
  else return;
  event.preventDefault();
}

// As in every CSV that farfield writes, an apostrophe keeps text from running as a spreadsheet's formula.
function cell(text) {
  const inert = /^(\s*[=+\-@]|[\t\r])/.test(text) && !/^-?[\d.]+$/.test(text) ? `'${text}` : text;
  return /[",;\t\r\n]/.test(inert) ? `"${inert.replaceAll('"', '""')}"` : inert;
}

function save() {
  const lines = Object.entries(marks).map(([key, { verdict, label = "" }]) => {
    const [file, digest] = JSON.parse(key);
    return [file, verdict, label, digest].map(cell).join(",");
  });
  const text = ["path,verdict,label,digest", ...lines, ""].join("\n");
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "reviews.csv" }).click();
}

if (bar && tiles.length) {
  for (const tile of tiles) {
    tile.tabIndex = 0;
    tile.onkeydown = onKey;
    tile.append(controls([tile], actionsFor([tile]), ""));
  }
  for (const group of document.querySelectorAll(".group")) {
    const chosen = tilesOf(group);
    const actions = group.matches(".copies") ? ["keep first"] : actionsFor(chosen);
    const box = controls(chosen, [...actions, "undo"], `All ${chosen.length}:`);
    if (chosen.length > 1) (group.querySelector(".strip, .cases") ?? group.firstChild).before(box);
  }
  bar.querySelector(".save").onclick = save;
  bar.querySelector(".clear").onclick = () => {
    if (confirm("Clear every mark?")) marks = {};
    store();
  };
  addEventListener("storage", load); // another page of this store has changed the marks
  bar.hidden = false;
  load();
}
