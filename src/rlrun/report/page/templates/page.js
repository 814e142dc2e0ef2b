const words = new Intl.Collator("en", { numeric: true });

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = sign === 1 ? "ascending" : "descending";
  const rows = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, text: cell.dataset.value ?? cell.textContent };
  });
  const inOrder = (a, b) => (isNaN(a - b) ? words.compare(a, b) : a - b);
  // Rows with no value stay last in either direction.
  rows.sort((a, b) => (a.text === "-") - (b.text === "-") || sign * inOrder(a.text, b.text));
  body.replaceChildren();
  for (const { row } of rows) body.append(row);
}

function pickOut(event) {
  const setting = event.target.closest("[data-setting]:not(.band, .seeds)")?.dataset.setting;
  document.body.classList.toggle("picking", setting !== undefined);
  for (const part of document.querySelectorAll("svg [data-setting]")) {
    part.classList.toggle("picked", part.dataset.setting === setting);
  }
}

for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => sortBy(heading));
}
document.addEventListener("pointerover", pickOut);
document.addEventListener("focusin", pickOut);
