// The list of signatures in the database report. It reads the JSON that page.py put into the page,
// and shows the rows that match the filters, a hundred at a time. Every name goes in through
// textContent, so that nothing from a user's design is read as HTML.
"use strict";

const ROWS_AT_A_TIME = 100;
const CHOICES = ["unit", "stage", "outcome", "severity", "shape"];
const form = document.getElementById("filters");
const body = document.getElementById("rows");
const more = document.getElementById("more");

const signatures = JSON.parse(document.getElementById("signatures").textContent).flatMap((unit) =>
  unit.fault.map((fault, row) => {
    const valueOf = (column) => unit[column].values[unit[column].rows[row]];
    return {
      id: unit.prefix + fault,
      unit: unit.unit,
      activation: unit.activation[row],
      injectArguments: unit.inject[unit.changed[row]],
      stage: valueOf("stage"),
      source: valueOf("source"),
      outcome: valueOf("outcome"),
      severity: valueOf("severity"),
      shape: valueOf("shape"),
    };
  }),
);
let matching = [];
let shown = 0;

// As in the rest of the report, a rare event never reads as 0%, nor a near certain one as 100%.
function percent(share) {
  if (share > 0 && share < 0.001) return `${Number((100 * share).toPrecision(2))}%`;
  return `${(share < 1 ? Math.min(100 * share, 99.9) : 100).toFixed(1)}%`;
}

function appendRow(signature) {
  const row = body.insertRow();
  row.className = "joined";
  for (const name of ["stage", "source", "outcome", "severity", "shape"]) {
    row.insertCell().textContent = signature[name];
    row.lastChild.className = name;
  }
  row.insertCell().textContent = percent(signature.activation);
  row.lastChild.className = "n";

  const line = document.createElement("pre");
  if (signature.injectArguments === null) {
    line.textContent = `${signature.id} has no wrong floating-point result to inject.`;
  } else {
    line.className = "command";
    line.textContent = `stuckat.inject(model, ${JSON.stringify(signature.id)}${signature.injectArguments})`;
  }
  const cell = body.insertRow().insertCell();
  cell.colSpan = row.cells.length;
  cell.append(line);
}

function showMore() {
  matching.slice(shown, shown + ROWS_AT_A_TIME).forEach(appendRow);
  shown = Math.min(shown + ROWS_AT_A_TIME, matching.length);
  more.hidden = shown === matching.length;
  const count = (number) => number.toLocaleString("en");
  document.getElementById("count").textContent =
    `${count(matching.length)} of ${count(signatures.length)} signatures match.` +
    (more.hidden ? "" : ` The first ${count(shown)} are shown.`);
}

// Offer only the values that occur in the chosen unit, and keep a choice that is still among them.
function offerChoices() {
  const unit = form.elements.unit.value;
  const ofUnit = signatures.filter((signature) => !unit || signature.unit === unit);
  for (const name of CHOICES) {
    const select = form.elements[name];
    const chosen = select.value;
    const values = new Set((name === "unit" ? signatures : ofUnit).map((s) => s[name]));
    values.delete("");
    const options = [...values].sort().map((value) => new Option(value, value));
    select.replaceChildren(new Option("any", ""), ...options);
    select.value = values.has(chosen) ? chosen : "";
  }
}

function applyFilters() {
  const text = form.elements.text.value.trim().toLowerCase();
  const chosen = CHOICES.map((name) => [name, form.elements[name].value]).filter(([, v]) => v);
  matching = signatures.filter(
    (signature) =>
      chosen.every(([name, value]) => signature[name] === value) &&
      `${signature.id} ${signature.source}`.toLowerCase().includes(text),
  );
  shown = 0;
  body.replaceChildren();
  showMore();
}

form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", (event) => {
  if (event.target.name === "unit") offerChoices();
  applyFilters();
});
more.addEventListener("click", showMore);

// A stage's name, in a unit's table, links to the list with that unit and stage chosen.
for (const link of document.querySelectorAll("a[data-unit]")) {
  link.addEventListener("click", () => {
    form.reset();
    form.elements.unit.value = link.dataset.unit;
    offerChoices();
    const stage = link.dataset.stage;
    // A stage whose faults are all masked has no signature, and so is not yet among the choices.
    if (![...form.elements.stage.options].some((option) => option.value === stage)) {
      form.elements.stage.add(new Option(stage, stage));
    }
    form.elements.stage.value = stage;
    applyFilters();
  });
}

offerChoices();
applyFilters();
