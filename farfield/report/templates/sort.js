// A click on a heading sorts its table. Numbers go by value, and empty cells stay last.
const collator = new Intl.Collator("en", { numeric: true });

function compare(a, b) {
  const [x, y] = [a, b].map((text) => Number(text.split(/[\s*%]/)[0].replaceAll(",", "")));
  return Number.isNaN(x) || Number.isNaN(y) ? collator.compare(a, b) : x - y;
}

for (const heading of document.querySelectorAll("th:not(:empty)")) {
  const button = document.createElement("button");
  button.append(...heading.childNodes);
  heading.append(button);
  button.addEventListener("click", () => {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const body = heading.closest("table").tBodies[0];
    const text = (row) => row.cells[heading.cellIndex].textContent.trim();
    body.append(
      ...[...body.rows].sort((a, b) => !text(a) - !text(b) || sign * compare(text(a), text(b))),
    );
  });
}
