// Optional: adds a tooltip with the value under the pointer, and highlights the rows clicked.
const readout = document.getElementById("readout");

function nearest(chart, event) {
  const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
  let best = { distance: 30 };
  for (const line of chart.querySelectorAll("polyline:not(.dimmed)")) {
    line.dataset.values.split(" ").forEach((pair, index) => {
      const distance = Math.hypot(line.points[index].x - at.x, line.points[index].y - at.y);
      if (distance < best.distance) best = { distance, line, pair };
    });
  }
  return best;
}

// The listeners are the document's, since the dashboard replaces its charts and rows.
document.addEventListener("pointermove", (event) => {
  const chart = event.target.closest?.(".chart");
  const { line, pair } = chart && !event.target.closest(".mark") ? nearest(chart, event) : {};
  readout.hidden = !line;
  if (readout.hidden) return;
  const [x, y] = pair.split(",").map(Number);
  readout.textContent = `${line.dataset.name}\n${y} at ${x.toLocaleString("en")}`;
  readout.style.left = `${Math.min(event.clientX + 12, innerWidth - readout.offsetWidth - 20)}px`;
  readout.style.top = `${event.clientY + 14}px`;
});

const picked = new Set();

function dimUnpicked() {
  for (const element of document.querySelectorAll("[data-rank]")) {
    element.classList.toggle("dimmed", picked.size > 0 && !picked.has(element.dataset.rank));
  }
}

function pick(event) {
  const rank = event.target.closest?.("#runs tr[data-rank]")?.dataset.rank;
  if (rank !== undefined && !picked.delete(rank)) picked.add(rank);
  dimUnpicked();
}

document.addEventListener("click", pick);
document.addEventListener("keydown", (event) => event.key === "Enter" && pick(event));
