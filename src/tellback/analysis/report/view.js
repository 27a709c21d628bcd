// The view lives in the URL alone. Controls only change the URL, and the page is drawn from it.
"use strict";

const currentView = () => new URLSearchParams(location.hash.slice(1));

function go(changes, { replace = false, state = "drawn" } = {}) {
  const view = currentView();
  for (const [name, value] of Object.entries(changes)) {
    if (value) view.set(name, value);
    else view.delete(name);
  }
  history[replace ? "replaceState" : "pushState"](state, "", `#${view}`);
  drawPage();
}

// The focus goes along, so that the next Tab stays in view.
function scrollToPlace({ toTheList = false } = {}) {
  const place = document.getElementById(currentView().get("at"));
  place?.scrollIntoView();
  if (document.querySelector("dialog").open) return;
  (toTheList ? place?.querySelector("output") : place)?.focus({ preventScroll: true });
}

// Everything from the data goes in through textContent, so it stays text.
function add(parent, tag, text, className) {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text ?? "";
  element.dir = "auto";
  if (className) element.className = className;
  return element;
}

function lookUp(table, key) {
  return Object.hasOwn(table, key) ? table[key] : undefined;
}
