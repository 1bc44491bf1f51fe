// Labelling: the log of labels, its storage in the browser, the sheet, and the keyboard.

const { galaxies } = data;
const CLASS_KEYS = [..."1234567890bceghijklmpqrtxy"];
const MISSING_LABEL_PATTERN = new RegExp(`^(?:${data.missing_label_pattern})$`, "i");
const galaxyIndices = new Map(galaxies.map((galaxy, index) => [galaxy.id, index]));
const display = { stretchIndex: 0, fieldIndex: 0, hasOverlays: true };

// The log has a [galaxy id, label] for each label given; the last one for a galaxy counts. It may also have
// galaxies of an earlier page of the same name, which are kept.
let state = { log: [], classNames: [], savedLog: "[]" };
let currentIndex = 0;
let message = "";

const getLabels = () => new Map(state.log.filter(([id]) => galaxyIndices.has(id)));
const getClassNames = () => [...new Set([...data.class_names, ...state.classNames])];
const hasUnsavedLabels = () => state.savedLog !== JSON.stringify([...getLabels()]);
const findLastEntry = () => state.log.findLastIndex(([id]) => galaxyIndices.has(id));

function accessStorage(operation) {
  try {
    operation();
  } catch {
    getElement("storage-warning").hidden = false;
  }
}
const loadState = () => accessStorage(() => (state = JSON.parse(localStorage[data.storage_key] ?? "null") ?? state));
const storeState = () => accessStorage(() => (localStorage[data.storage_key] = JSON.stringify(state)));

function findUnlabelledIndex(start) {
  const labels = getLabels();
  const indices = galaxies.map((_, offset) => (start + offset) % galaxies.length);
  return indices.find((index) => !labels.has(galaxies[index].id)) ?? start;
}

function assignLabel(label) {
  state.log.push([galaxies[currentIndex].id, label]);
  storeState();
  currentIndex = findUnlabelledIndex(currentIndex);
}

function undoLabel() {
  if (findLastEntry() < 0) return;
  const [[id]] = state.log.splice(findLastEntry(), 1);
  storeState();
  currentIndex = galaxyIndices.get(id);
}

function formatCell(text) {
  const escapedText = /^[-=+@']/.test(text) ? `'${text}` : text;
  return /[",;\n]/.test(escapedText) ? `"${escapedText.replaceAll('"', '""')}"` : escapedText;
}

function saveSheet() {
  const labels = getLabels();
  const lines = galaxies.map((galaxy) => galaxy.sheet_row + formatCell(labels.get(galaxy.id) ?? ""));
  const sheet = new Blob([[data.sheet_header, ...lines, ""].join("\n")], { type: "text/csv" });
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(sheet), download: data.sheet_name }).click();
  state.savedLog = JSON.stringify([...labels]);
  storeState();
  message = `Your browser has downloaded ${data.sheet_name}.`;
}

function showClassForm(isShown) {
  getElement("class-form").hidden = !isShown;
  getElement("class-name").value = "";
  getElement("class-name")[isShown ? "focus" : "blur"]();
}

function submitClass() {
  const text = getElement("class-name").value.trim().replaceAll(/\s+/g, " ");
  if (MISSING_LABEL_PATTERN.test(text.replace(/\.+$/, ""))) {
    message = `"${text}" would be read as no label; choose another name.`;
    return;
  }
  const existingName = getClassNames().find((name) => name.toLowerCase() === text.toLowerCase());
  if (existingName === undefined) state.classNames.push(text);
  showClassForm(false);
  assignLabel(existingName ?? text);
}

function listLabelKeys() {
  const classKeys = getClassNames().map((name, index) => [CLASS_KEYS[index] ?? "", name]);
  return [...classKeys, ["u", data.unsure_label], ["w", data.wrong_association_label]];
}

const ACTIONS = {
  z: undoLabel,
  backspace: undoLabel,
  arrowleft: () => (currentIndex = Math.max(currentIndex - 1, 0)),
  arrowright: () => (currentIndex = Math.min(currentIndex + 1, galaxies.length - 1)),
  n: () => showClassForm(true),
  d: saveSheet,
  s: () => (display.stretchIndex = (display.stretchIndex + 1) % Object.keys(STRETCHES).length),
  f: () => (display.fieldIndex = 1 - display.fieldIndex),
  o: () => (display.hasOverlays = !display.hasOverlays),
  v: () => getElement("legacy-link").click(),
  a: () => getElement("aladin-link").click(),
};
const CONTROL_ACTIONS = { z: undoLabel, s: saveSheet };

function createElement(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

function renderClassButtons(currentLabel) {
  const buttons = listLabelKeys().map(([key, label], index) => {
    // Buttons are reused, so that the one with the focus keeps it.
    const button = getElement("classes").children[index] ?? getElement("classes").appendChild(createElement("button"));
    button.replaceChildren(...(key ? [createElement("kbd", key.toUpperCase()), " "] : []), label);
    button.ariaPressed = label === currentLabel;
    button.onclick = () => runAction(() => assignLabel(label));
    return button;
  });
  while (getElement("classes").children.length > buttons.length) getElement("classes").lastChild.remove();
}

function renderPosition({ position, view }) {
  getElement("links").hidden = !position;
  getElement("position").textContent = position ? `RA ${position[0].toFixed(5)}°, Dec ${position[1].toFixed(5)}° ·` : "";
  for (const id of ["legacy-link", "aladin-link"]) getElement(id).removeAttribute("href");
  if (!position) return;
  const [ra, dec] = position;
  const width = view.field_widths[1];
  // At zoom 14, the Legacy Surveys viewer shows about 260 arcseconds in 1,000 pixels.
  const zoom = Math.min(Math.round(14 + Math.log2(260 / width)), 16);
  getElement("legacy-link").href = `https://www.legacysurvey.org/viewer?ra=${ra}&dec=${dec}&zoom=${zoom}&mark=${ra},${dec}`;
  getElement("aladin-link").href =
    `https://aladin.cds.unistra.fr/AladinLite/?target=${ra.toFixed(6)}%20${dec.toFixed(6)}&fov=${(width / 3600).toFixed(4)}`;
}

// Shows the model's answer for the current galaxy if it has a label, and otherwise for the last one labelled.
function renderAnswer(labels) {
  const index = labels.has(galaxies[currentIndex].id) ? currentIndex : galaxyIndices.get(state.log[findLastEntry()]?.[0]);
  const galaxy = galaxies[index];
  getElement("answer").hidden = !galaxy;
  getElement("answer-title").textContent = galaxy ? `${index === currentIndex ? "This galaxy" : "Last labelled"}: ${index + 1}. ${galaxy.name}` : "";
  getElement("answer-text").textContent = galaxy ? `Your label: ${labels.get(galaxy.id)}. The model: ${galaxy.predicted_class}.` : "";
  getElement("answer-details").textContent = galaxy?.details ?? "";
  const rows = (galaxy?.probabilities ?? []).map(([name, mean, low, high]) => {
    const bar = Object.assign(createElement("meter"), { value: mean });
    const cells = [name, bar, `${mean.toFixed(2)} (${low.toFixed(2)} to ${high.toFixed(2)})`];
    return createElement("tr", ...cells.map((cell) => createElement("td", cell)));
  });
  getElement("probabilities").replaceChildren(...rows);
}

function renderPage() {
  const galaxy = galaxies[currentIndex];
  const labels = getLabels();
  const reminder = labels.size === galaxies.length && hasUnsavedLabels() ? "Press D to save the sheet." : "";
  getElement("name").textContent = `${currentIndex + 1}. ${galaxy.name}`;
  getElement("status").textContent = `${labels.size} of ${galaxies.length} labelled. ${message || reminder}`;
  Object.assign(getElement("progress"), { max: galaxies.length, value: labels.size });
  getElement("stretch").textContent = Object.keys(STRETCHES)[display.stretchIndex];
  getElement("field").textContent = ["galaxy", "wide"][display.fieldIndex];
  renderPosition(galaxy);
  renderClassButtons(labels.get(galaxy.id));
  renderAnswer(labels);
  drawPicture(galaxy, display);
}

function runAction(action) {
  message = "";
  action();
  renderPage();
}

function findAction(event) {
  const key = event.key.toLowerCase();
  if (event.altKey) return undefined;
  if (event.target === getElement("class-name")) return key === "escape" ? () => showClassForm(false) : undefined;
  if (event.ctrlKey || event.metaKey) return CONTROL_ACTIONS[key];
  // Some layouts have digits only with Shift, so the position of a digit's key also counts.
  const labelKey = event.code.match(/^Digit(\d)$/)?.[1] ?? key;
  const label = listLabelKeys().find(([candidate]) => candidate === labelKey)?.[1];
  return label === undefined ? ACTIONS[key] : () => assignLabel(label);
}

addEventListener("keydown", (event) => {
  const action = findAction(event);
  if (!action) return;
  event.preventDefault();
  // A key that is held down must not label, or undo, galaxies unseen.
  if (!event.repeat || event.key.startsWith("Arrow")) runAction(action);
});
getElement("class-form").addEventListener("submit", (event) => {
  event.preventDefault();
  runAction(submitClass);
});
for (const button of document.querySelectorAll("[data-key]")) {
  button.addEventListener("click", () => runAction(ACTIONS[button.dataset.key]));
}
// Another tab with this page has changed the labels.
addEventListener("storage", () => runAction(loadState));
addEventListener("beforeunload", (event) => {
  if (!getElement("storage-warning").hidden && hasUnsavedLabels()) event.preventDefault();
});

loadState();
currentIndex = findUnlabelledIndex(0);
renderPage();
