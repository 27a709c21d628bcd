// The item browser.
const PAGE_SIZE = 10;
const GROUP = "group.";
const FILTERS = ["search", "verdict", "verdict_b", "disagree", "item"];
const form = document.querySelector("#items form");
const parsed = new Map();
let drawnItems, drawnTask;

function dataOf(script) {
  if (!parsed.has(script)) parsed.set(script, JSON.parse(script.textContent));
  return parsed.get(script);
}

const imageAt = (place) => dataOf(document.getElementById("images"))[place];

// What the URL asks for. A value that this report lacks is named, and never silently dropped.
function selectionOf(view) {
  const unknown = [];
  const among = (name, known, usual) => {
    const value = view.get(name);
    if (value && !known.includes(value)) unknown.push(value);
    return known.includes(value) ? value : usual;
  };
  const tasks = [...form.elements.task.options].map((option) => option.value);
  const task = among("task", tasks, tasks[0]);
  const data = dataOf(document.getElementById(task).querySelector("script"));
  const a = among("a", data.runs, data.ranked[0]);
  const b = among("b", data.runs, data.ranked.find((run) => run !== a) ?? a);
  const groups = [...view].filter(([name]) => name.startsWith(GROUP));
  return {
    task, data, a, b, unknown,
    groups: groups.map(([name, label]) => [name.slice(GROUP.length), label]),
    ...Object.fromEntries(FILTERS.map((name) => [name, view.get(name) ?? ""])),
  };
}

function matching({ data, a, b, groups, search, verdict, verdict_b, disagree, item: wanted }) {
  const runs = [a, b].map((name) => data.runs.indexOf(name));
  const has = (labels, [group, label]) => labels.some((pair) => pair[0] === group && pair[1] === label);
  const inGroups = data.labels.map((labels) => groups.every((wanted) => has(labels, wanted)));
  const words = search.trim().toLowerCase();
  const holds = (text) => Boolean(text) && words.split(/\s+/).every((word) => text.toLowerCase().includes(word));
  // A group's name is in every item, so it counts only in a search such as "domain: natural".
  const searched = (pair) => (words.includes(":") ? pair.join(": ") : pair[1]);
  const inLabels = data.labels.map((labels) => labels.some((pair) => isNamed(searched(pair))));
  const captioned = new Set(
    runs.flatMap((run) => Object.keys(data.captions[run]).filter((key) => holds(data.captions[run][key]))),
  );

  function isNamed(label) {
    return holds(label) || holds(label.replaceAll("_", " "));
  }

  const order = data.orders[runs[0]];
  const items = order.length ? [...new Set([...order.map((at) => data.items[at]), ...data.items])] : data.items;
  return items.filter((item) => {
    const [first, second] = runs.map((run) => data.answers[item.answers[run]]);
    const differ = (part) => first && second && first[part].toLowerCase() !== second[part].toLowerCase();
    return (
      (first || second) &&
      (!wanted || item.id === wanted) &&
      inGroups[item.groups] &&
      (!verdict || first?.[0] === verdict) &&
      (!verdict_b || second?.[0] === verdict_b) &&
      (!disagree || differ(disagree === "verdicts" ? 0 : 1)) &&
      (!words ||
        inLabels[item.groups] ||
        captioned.has(item.source) ||
        [item.id, item.question, data.truths[item.truth], first?.[2], second?.[2]].some(holds))
    );
  });
}

function offer(select, values) {
  const sorted = [...new Set(values)].sort(new Intl.Collator("en", { numeric: true }).compare);
  select.replaceChildren(new Option("any", ""), ...sorted.map((value) => new Option(value, value)));
}

function offerFilters({ data }) {
  const { a, b, verdict, verdict_b } = form.elements;
  for (const select of [a, b]) {
    select.replaceChildren(...data.runs.map((run, index) => new Option(data.names[index], run)));
  }
  for (const select of [verdict, verdict_b]) offer(select, data.answers.map((answer) => answer[0]));
  const labels = data.labels.flat();
  const groups = document.getElementById("groups");
  groups.replaceChildren();
  for (const group of new Set(labels.map((pair) => pair[0]))) {
    const select = add(add(groups, "label", group.replaceAll("_", " ")), "select");
    select.name = GROUP + group;
    offer(select, labels.filter((pair) => pair[0] === group).map((pair) => pair[1]));
  }
  for (const part of form.querySelectorAll(".paired")) part.hidden = data.runs.length < 2;
}

function showFilters(selection, view) {
  if (drawnTask !== selection.task) offerFilters(selection);
  drawnTask = selection.task;
  for (const control of form.querySelectorAll("[name]")) {
    const value = lookUp(selection, control.name) ?? view.get(control.name) ?? "";
    if (control.value !== value) control.value = value;
    // A link may ask for a verdict or a label that no item has.
    if (control.value !== value && control.add) control.add(new Option(value, value, false, true));
  }
}

function addText(parent, text, className = "") {
  const paragraph = add(parent, "p", text, className);
  if (text.length < 400 && text.split("\n").length < 8) return;
  paragraph.classList.add("folded");
  const button = add(parent, "button", "Show all", "unfold");
  button.addEventListener("click", () => {
    button.textContent = paragraph.classList.toggle("folded") ? "Show all" : "Show less";
  });
}

function drawPictures(article, item, pictures) {
  const strip = add(article, "div", "", pictures.length > 2 ? "pictures frames" : "pictures");
  pictures.forEach(([label, place], index) => {
    const figure = add(strip, "figure");
    const button = add(figure, "button");
    Object.assign(add(button, "img"), { src: imageAt(place), alt: `Enlarge ${item.source} ${label}` });
    button.addEventListener("click", () => go({ zoom: `${index + 1}:${item.id}` }, { state: "zoomed" }));
    if (label) add(figure, "figcaption", label, "quiet");
  });
}

function drawItem(list, { data, a, b }, item) {
  const article = add(list, "article");
  article.dataset.id = item.id;
  const pictures = lookUp(data.pictures, item.source);
  if (pictures) drawPictures(article, item, pictures);
  drawTexts(article, { data, a, b }, item);
}

function drawTexts(article, { data, a, b }, item) {
  const question = add(article, "div");
  const labels = data.labels[item.groups].map((pair) => pair.join(": "));
  add(question, "p", [item.id, ...labels].join(" · "), "quiet");
  add(question, "p", item.question);
  const truth = data.truths[item.truth];
  if (truth.length > 200) addText(question, `Truth: ${truth}`);
  else if (truth) add(add(question, "p"), "b", `Truth: ${truth}`);
  for (const run of new Set([a, b].map((name) => data.runs.indexOf(name)))) {
    const answer = add(article, "div");
    add(answer, "p", data.names[run], "quiet");
    if (item.answers[run] === null) {
      add(answer, "p", "This run lacks the item.");
      continue;
    }
    const [verdict, reading, reply, reasoning] = data.answers[item.answers[run]];
    const line = add(answer, "p");
    add(line, "span", verdict, "mark").dataset.verdict = verdict;
    add(line, "span", reading);
    if (reply) addText(answer, `Reply: ${reply}`);
    if (reasoning) addText(answer, `Reasoning: ${reasoning}`, "quiet");
    const caption = lookUp(data.captions[run], item.source);
    if (caption) addText(answer, `Caption: ${caption}`, "quiet");
  }
}

function drawItems(view) {
  const selection = selectionOf(view);
  const { data, ...asked } = selection;
  showFilters(selection, view);
  drawZoom(selection, view);
  const state = JSON.stringify([asked, view.get("page")]);
  if (state === drawnItems) return;
  drawnItems = state;
  const notes = document.getElementById("item-notes");
  notes.replaceChildren();
  for (const name of selection.unknown) add(notes, "li", `The link names ${name}, which is not here.`);
  if (selection.item) add(notes, "li", `Only the item ${selection.item} is shown. Clear the filters for the others.`);
  for (const note of data.notes) add(notes, "li", note);
  const shown = matching(selection);
  const pages = Math.max(1, Math.ceil(shown.length / PAGE_SIZE));
  const page = Math.max(1, Math.min(parseInt(view.get("page")) || 1, pages));
  const [count, total] = [shown, data.items].map((list) => list.length.toLocaleString("en"));
  document.querySelector("output").textContent = `${count} of ${total} items, page ${page} of ${pages}`;
  for (const button of document.querySelectorAll("[data-turn]")) {
    button.value = page + Number(button.dataset.turn);
    button.disabled = button.value < 1 || button.value > pages;
  }
  const list = document.getElementById("list");
  list.replaceChildren();
  for (const item of shown.slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE)) drawItem(list, selection, item);
}

function withoutFilters() {
  const groups = [...currentView().keys()].filter((name) => name.startsWith(GROUP));
  return Object.fromEntries([...FILTERS, ...groups, "page"].map((name) => [name, ""]));
}

// Another benchmark keeps the pair of checkpoints, and each filter that it can meet.
function keptFor(task, { a, b }) {
  const data = dataOf(document.getElementById(task).querySelector("script"));
  const kept = { item: "", a: data.runs.includes(a) ? a : "", b: data.runs.includes(b) ? b : "" };
  for (const [name, value] of currentView()) {
    const isLabel = (pair) => GROUP + pair[0] === name && pair[1] === value;
    if (name.startsWith(GROUP) && !data.labels.flat().some(isLabel)) kept[name] = "";
    if (name.startsWith("verdict") && !data.answers.some((answer) => answer[0] === value)) kept[name] = "";
  }
  if (data.runs.length < 2) kept.disagree = kept.verdict_b = "";
  return kept;
}

function listenToItems() {
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", ({ target }) => {
    const { task, a, b, data, search } = selectionOf(currentView());
    // The checkpoints are named, so that the link stays true when another one takes the lead.
    const kept = target.name === "task" ? keptFor(target.value, { a, b }) : { task, a, b, item: "" };
    if (data.runs.length < 2) kept.a = kept.b = "";
    if (target.name === "a" && target.value === b) kept.b = a;
    // Typing on makes no further step for Back to undo.
    const replace = Boolean(target.name === "search" && search && target.value);
    go({ at: "items", ...kept, page: "", [target.name]: target.value }, { replace });
  });
  document.getElementById("clear").addEventListener("click", () => go({ at: "items", ...withoutFilters() }));
  for (const button of document.querySelectorAll("[data-turn]")) {
    button.addEventListener("click", () => {
      go({ at: "items", page: button.value });
      scrollToPlace({ toTheList: true });
    });
  }
}
