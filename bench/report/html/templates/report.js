const lowerIsBetter = JSON.parse(document.body.dataset.lower);
const getDataRows = (parent) => [...parent.querySelectorAll("tr:has(td)")];

// Labels that start with a number, such as a sweep's values, are compared by that number.
function compareText(first, second) {
  return parseFloat(first) - parseFloat(second) || first.localeCompare(second, undefined, { numeric: true });
}

function sortTable(heading) {
  const table = heading.closest("table");
  const isText = heading.classList.contains("text");
  const previousOrder = heading.getAttribute("aria-sort");
  const isCost = /^(Parameters|Training seconds)/.test(heading.textContent);
  const isAscending = previousOrder ? previousOrder === "descending" : isText || isCost || lowerIsBetter.includes(heading.textContent);
  for (const cell of table.tHead.rows[0].cells) cell.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", isAscending ? "ascending" : "descending");
  const compareRows = (first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[heading.cellIndex]);
    const missingOrder = ("value" in b.dataset) - ("value" in a.dataset);
    const difference = isText ? compareText(a.textContent, b.textContent) : a.dataset.value - b.dataset.value;
    return missingOrder || (isAscending ? difference : -difference) || 0;
  };
  // A leaderboard's blocks are sorted separately, since each is ranked by itself.
  if (table.closest(".published")) table.tBodies[0].append(...getDataRows(table).sort(compareRows));
  else for (const block of table.tBodies) block.append(...getDataRows(block).sort(compareRows));
}

// Return the table in its current order, without marks and intervals. A last column names each row's block, if any has a title.
function serializeTable(table, separator) {
  const getText = (cell) => (cell.firstChild?.textContent ?? "").replace(/\s+/g, " ");
  // A spreadsheet would evaluate such text as a formula.
  const escapeFormula = (text) => (/^[=+\-@]/.test(text) ? `'${text}` : text);
  const quoteField = (text) => (text.includes(separator) || text.includes('"') ? `"${text.replaceAll('"', '""')}"` : text);
  const hasBlocks = table.querySelector(".group") !== null;
  const header = [...table.tHead.rows[0].cells].map(getText).map((name, index, names) => (name === "Δ" ? `Δ ${names[index - 1]}` : name));
  const rows = getDataRows(table).map((row) => [
    ...[...row.cells].map((cell) => ("value" in cell.dataset ? formatNumber(cell, getText(cell)) : escapeFormula(getText(cell)))),
    ...(hasBlocks ? [row.parentElement.querySelector(".group")?.textContent ?? "Ranked"] : []),
  ]);
  return [[...header.map(escapeFormula), ...(hasBlocks ? ["Block"] : [])], ...rows].map((row) => row.map(quoteField).join(separator) + "\n").join("");
}

// Return `text`, or the cell's value if `text` has a unit or a thousands separator.
function formatNumber(cell, text) {
  return /[ ,]/.test(text) ? String(Math.round(cell.dataset.value)) : text;
}

function downloadText(text, type, name) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
}

for (const container of document.querySelectorAll(".table")) {
  const table = container.querySelector("table");
  const addHandler = (name, handler) => container.querySelector(`[data-export=${name}]`).addEventListener("click", handler);
  for (const heading of table.tHead.rows[0].cells) heading.addEventListener("click", () => sortTable(heading));
  JSON.parse(container.dataset.groups).forEach((textContent, index) => {
    if (!textContent) return;
    const row = Object.assign(table.tBodies[index].insertRow(0), { className: "group" });
    row.append(Object.assign(document.createElement("th"), { textContent, colSpan: table.rows[0].cells.length }));
  });
  addHandler("copy", async () => {
    const status = container.querySelector("output");
    try {
      await navigator.clipboard.writeText(serializeTable(table, "\t"));
      status.value = "Copied, for a spreadsheet.";
    } catch {
      status.value = "The browser did not allow copying. Download the CSV file.";
    }
  });
  addHandler("csv", () => downloadText("\ufeff" + serializeTable(table, ","), "text/csv", `${container.dataset.name}.csv`));
  addHandler("latex", (event) => downloadText(event.target.dataset.latex, "application/x-tex", `${container.dataset.name}.tex`));
}

function filterCases(input) {
  const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
  const cases = [...input.parentElement.querySelectorAll(".case")];
  for (const item of cases) {
    const text = [...item.querySelectorAll(".id, .dialogue :is(span, i, mark)")].map((part) => part.textContent).join(" ");
    item.hidden = !words.every((word) => text.toLowerCase().includes(word));
  }
  input.nextElementSibling.value = `${cases.filter((item) => !item.hidden).length} of ${cases.length} cases`;
}

for (const input of document.querySelectorAll("input[type=search]")) {
  input.addEventListener("input", () => filterCases(input));
  // After Back, the browser restores the input without an input event, and only once the page is shown.
  addEventListener("pageshow", () => setTimeout(filterCases, 0, input));
}

function revealElement(id) {
  const element = document.getElementById(id);
  for (let details = element?.closest("details"); details; details = details.parentElement.closest("details")) details.open = true;
  element?.scrollIntoView();
}

const menu = document.querySelector("header select");
let isBrowsingByKey = false;

function navigateToSelection() {
  if (!menu.value) return;
  location.hash = menu.value;
  revealElement(menu.value);
  menu.value = "";
}

// An arrow key changes the value of a closed menu. It only moves the selection, which Enter confirms.
menu.addEventListener("keydown", (event) => {
  isBrowsingByKey = event.key !== "Enter";
  if (event.key === "Enter" && menu.value) {
    event.preventDefault();
    navigateToSelection();
  }
});
menu.addEventListener("keyup", () => (isBrowsingByKey = false));
menu.addEventListener("change", () => isBrowsingByKey || navigateToSelection());
for (const event of ["hashchange", "load"]) addEventListener(event, () => revealElement(decodeURIComponent(location.hash.slice(1))));
