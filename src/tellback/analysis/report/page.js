// The overview, the tasks' sections and the navigation.
const DETAILS = "details.";
const PAPER_WIDTH = 680;
const grids = Object.fromEntries(
  [...document.querySelectorAll("[data-columns]")].map((grid) => [grid.dataset.columns, grid]),
);
let drawnColumns;

function drawBoard(view) {
  const state = `${view.get("columns")} ${innerWidth}`;
  if (state === drawnColumns) return;
  drawnColumns = state;
  let shown = grids.all;
  if (grids.headlines) {
    grids.all.hidden = false;
    const fits = () => grids.all.scrollWidth <= grids.all.clientWidth + 1;
    // With few rows there is room to put each error under its score, which narrows the columns.
    grids.all.classList.remove("stacked");
    grids.all.classList.toggle("stacked", !fits() && grids.all.querySelectorAll("tbody tr").length < 7);
    shown = lookUp(grids, view.get("columns")) ?? (fits() ? grids.all : grids.headlines);
    for (const grid of Object.values(grids)) grid.hidden = grid !== shown;
    for (const part of document.querySelectorAll("[data-belongs-to]")) {
      part.hidden = grids[part.dataset.belongsTo] !== shown;
    }
    const button = document.getElementById("columns");
    button.value = shown === grids.all ? "headlines" : "all";
    button.textContent = shown === grids.all ? "Headlines only" : "All columns";
  }
  const best = shown.querySelector("td:nth-child(2).best");
  if (best) shown.scrollTop = best.offsetTop - shown.clientHeight / 2;
}

function drawDetails(section, view) {
  const select = section.querySelector(".details-of");
  select.value = view.get(DETAILS + section.id) ?? section.dataset.leader;
  if (select.selectedIndex < 0) select.value = section.dataset.leader;
  const panel = section.querySelector(".panel");
  if (panel.dataset.run === select.value) return;
  panel.dataset.run = select.value;
  const isOpen = panel.querySelector("details")?.open;
  panel.replaceChildren(section.querySelectorAll("template")[select.selectedIndex].content.cloneNode(true));
  if (isOpen) panel.querySelector("details")?.setAttribute("open", "");
}

function drawPage() {
  const view = currentView();
  drawBoard(view);
  for (const section of document.querySelectorAll(".task")) drawDetails(section, view);
  drawItems(view);
}

// Back returns the focus to the link that was followed, or to its section if that was redrawn.
const leftFrom = new Map();

function comeBack() {
  drawPage();
  leftFrom.get(location.hash)?.find((element) => element?.isConnected)?.focus({ preventScroll: true });
  leftFrom.delete(location.hash);
}

// A link to items replaces the filters, and a link in the navigation keeps them.
function follow(link) {
  const asked = Object.fromEntries(new URLSearchParams(link.getAttribute("href").slice(1)));
  leftFrom.set(location.hash, [link, link.closest("section")]);
  go(link.dataset.at ? asked : { ...withoutFilters(), a: "", b: "", ...asked });
  scrollToPlace({ toTheList: !link.dataset.at });
}

// Paper cannot scroll, so a wide table is scaled down to it.
function fitToPaper() {
  for (const table of document.querySelectorAll(".scrolls table")) {
    table.style.setProperty("--fit", Math.min(1, PAPER_WIDTH / (table.offsetWidth || 1)));
  }
}

// Paper cannot unfold either, so what is folded is opened until the printing ends.
function openForPaper() {
  const closed = document.querySelectorAll("details:not([open])");
  for (const details of closed) details.open = true;
  addEventListener("afterprint", () => closed.forEach((details) => (details.open = false)), { once: true });
  fitToPaper();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  const button = event.target.closest("button");
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    follow(link);
  } else if (button?.dataset.save) saveFigure(button);
  else if (button?.dataset.copy) copyTable(button);
  else if (button?.id === "columns") go({ at: "overview", columns: button.value });
});
for (const section of document.querySelectorAll(".task")) {
  section.querySelector(".details-of").addEventListener("input", ({ target }) => {
    go({ at: section.id, [DETAILS + section.id]: target.value });
  });
}
listenToItems();
listenToZoom();
addEventListener("resize", () => drawBoard(currentView()));
addEventListener("beforeprint", openForPaper);
addEventListener("popstate", comeBack);
// The browser restores the place on Back. An address that was typed or pasted has no place yet.
addEventListener("hashchange", () => {
  if (!history.state) scrollToPlace();
  history.replaceState(history.state ?? "drawn", "");
});
drawPage();
scrollToPlace();
history.replaceState(history.state ?? "drawn", "");
