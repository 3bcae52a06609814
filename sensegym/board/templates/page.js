// The address holds all of the state. A click changes the address, and `show` makes the page follow it.
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const address = () => new URLSearchParams(location.search);
const tasks = all("#tasks article");
const MAX_CLICK_DISTANCE = 12; // In the chart's units.
const OVERLAP_DISTANCE = 2; // Lines this much farther from a click than the nearest one are named with it.
const initialOrder = new Map(all("tbody tr, .curve").map((element, index) => [element, index]));
const compareInitialOrder = (a, b) => initialOrder.get(a) - initialOrder.get(b);

function chosenEntries() {
  return (address().get("compare") ?? document.querySelector("main").dataset.compare).split(",").filter(Boolean);
}

function sort(table) {
  const requested = address().get(table.dataset.sort) ?? "";
  const buttons = all("thead button", table);
  const found = buttons.findIndex((button) => button.value === requested.replace(/^-/, ""));
  const column = Math.max(found, 0);
  const sign = found >= 0 && requested.startsWith("-") ? -1 : 1;
  const order = (a, b) => {
    if (column === 0) return sign * compareInitialOrder(a, b);
    if (column === 1) return sign * a.cells[1].firstChild.textContent.localeCompare(b.cells[1].firstChild.textContent);
    const [first, second] = [a, b].map((row) => row.cells[column].dataset.value);
    if (!first || !second) return !first - !second; // A missing figure goes last either way.
    return sign * (first - second);
  };
  for (const body of table.tBodies) {
    body.append(...all("tr:not(.divider)", body).sort((a, b) => order(a, b) || compareInitialOrder(a, b)));
  }
  buttons.forEach((button, index) => {
    button.parentElement.ariaSort = index !== column ? null : sign > 0 ? "ascending" : "descending";
  });
}

function showChosen(task) {
  const chosen = chosenEntries();
  for (const mark of all("[data-entry]", task)) {
    const isChosen = chosen.includes(mark.dataset.entry);
    mark.classList.toggle("chosen", isChosen);
    if (mark.matches("button")) mark.ariaPressed = isChosen;
  }
  const curves = all(".curve", task).sort(compareInitialOrder);
  curves[0].parentElement.append(...curves, ...curves.filter((curve) => curve.matches(".chosen")));
}

function measureDistance(point, curve) {
  const vertices = [...curve.querySelector("polyline").points];
  const distances = vertices.map((start, index) => {
    const end = vertices[index + 1] ?? start;
    const [dx, dy] = [end.x - start.x, end.y - start.y];
    const projection = ((point.x - start.x) * dx + (point.y - start.y) * dy) / (dx * dx + dy * dy || 1);
    const fraction = Math.min(Math.max(projection, 0), 1);
    return Math.hypot(start.x + fraction * dx - point.x, start.y + fraction * dy - point.y);
  });
  return Math.min(...distances);
}

function nameNearestCurves({ currentTarget: chart, clientX, clientY }) {
  const point = new DOMPoint(clientX, clientY).matrixTransform(chart.getScreenCTM().inverse());
  const curves = all(".curve", chart).reverse(); // The topmost is first.
  const distances = curves.map((curve) => measureDistance(point, curve));
  const limit = Math.min(Math.min(...distances) + OVERLAP_DISTANCE, MAX_CLICK_DISTANCE);
  curves.forEach((curve, index) => curve.classList.toggle("clicked", distances[index] <= limit));
  const tooltip = chart.nextElementSibling;
  const clicked = curves.filter((curve) => curve.matches(".clicked"));
  tooltip.value = clicked.map((curve) => curve.querySelector("title").textContent).join(", ");
  const box = chart.getBoundingClientRect();
  const left = Math.min(Math.max(clientX - box.left - tooltip.offsetWidth / 2, 0), box.width - tooltip.offsetWidth);
  tooltip.style.left = `${left}px`;
  tooltip.style.top = `${clientY - box.top - tooltip.offsetHeight - 14}px`;
}

function show() {
  const task = tasks.find((each) => each.id === address().get("task")) ?? tasks[0];
  const budgets = all("[data-budget]", task);
  const known = budgets.some((each) => each.dataset.budget === address().get("budget"));
  const shown = {
    task: task.id,
    budget: known ? address().get("budget") : task.dataset.middle,
  };
  for (const each of tasks) each.hidden = each !== task;
  for (const each of budgets) each.hidden = each.dataset.budget !== shown.budget;
  for (const [key, value] of Object.entries(shown)) {
    for (const button of all(`[data-set=${key}]`)) button.ariaPressed = button.value === value;
  }
  all("table").filter((table) => !table.closest("[hidden]")).forEach(sort);
  showChosen(task);
}

function choose(key, value) {
  const state = address();
  state.set(key, value);
  if (key === "task") state.delete("budget"); // Each task has budgets of its own.
  history.replaceState(null, "", `?${state.toString().replaceAll("%2C", ",")}${location.hash}`);
  show();
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("button, thead th");
  if (!button) return;
  const { entry, set } = button.dataset;
  if (set) {
    choose(set, button.value);
  } else if (entry) {
    const others = chosenEntries().filter((each) => each !== entry);
    choose("compare", button.ariaPressed === "true" ? others : [...others, entry]);
  } else {
    const heading = button.closest("th");
    const sign = heading.ariaSort === "ascending" ? "-" : "";
    choose(heading.closest("table").dataset.sort, sign + heading.firstChild.value);
  }
});

function followLinkToTask() {
  const task = tasks.find((each) => `#${each.id}` === location.hash);
  if (!task) return;
  history.replaceState(null, "", `${location.search}#tasks`);
  choose("task", task.id);
  document.querySelector("#tasks").scrollIntoView();
}

for (const chart of all(".chart > svg")) chart.addEventListener("click", nameNearestCurves);
addEventListener("popstate", show);
addEventListener("hashchange", followLinkToTask);
document.body.classList.add("scripted");
show();
followLinkToTask();
