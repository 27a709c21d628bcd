// The item browser.
const PAGE_SIZE = 10;
const GROUP = "group.";
const FILTERS = ["search", "verdict", "verdict_b", "disagree", "cause", "item"];
const CAUSES = { left_out: "omissions", wrong: "wrong statements", unparsed: "unparsed replies" };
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
  const score = among("score", Object.keys(data.scores), "");
  const groups = [...view].filter(([name]) => name.startsWith(GROUP));
  return {
    task, data, a, b, score, unknown,
    groups: groups.map(([name, label]) => [name.slice(GROUP.length), label]),
    ...Object.fromEntries(FILTERS.map((name) => [name, view.get(name) ?? ""])),
  };
}

// One run's answers and captions behind a score. An item that does not count has no answer.
function resultsOf(data, name, score) {
  const run = data.runs.indexOf(name);
  const indices = data.scores[score][run];
  const list = indices ? data.lists[indices.answers] : [];
  data.places ??= new Map(data.items.map((item, place) => [item, place]));
  return {
    name: data.names[run],
    captions: indices ? data.captions[indices.captions] : {},
    count: list.filter((answer) => answer !== null).length,
    answerTo(item) {
      const answer = data.answers[list[data.places.get(item)]];
      if (!answer) return undefined;
      const [verdict, reading, reply, reasoning, cause, value] = answer;
      return { verdict, reading, reply, reasoning, cause, value };
    },
  };
}

function meetsComparison(first, second, { data, disagree, cause }) {
  // Where each run has its own items, such as its claims, one that B lacks is a different answer.
  if (!second) return data.itemsVary && disagree === "answers";
  if (disagree === "answers") return first.reading.toLowerCase() !== second.reading.toLowerCase();
  if (disagree === "verdicts") return first.verdict !== second.verdict;
  // Points that were lost for another cause count as earned.
  const earned = (answer) => (!cause || answer.cause === cause ? answer.value : "1");
  return disagree === "shared" || earned(first) !== earned(second);
}

function matching(selection) {
  const { data, a, b, score, groups, search, verdict, verdict_b, disagree, item: wanted } = selection;
  const results = [a, b].map((name) => resultsOf(data, name, score));
  const has = (labels, [group, label]) => labels.some((pair) => pair[0] === group && pair[1] === label);
  const inGroups = data.labels.map((labels) => groups.every((wanted) => has(labels, wanted)));
  const words = search.trim().toLowerCase();
  const holds = (text) => Boolean(text) && words.split(/\s+/).every((word) => text.toLowerCase().includes(word));
  // A group's name is in every item, so it counts only in a search such as "domain: natural".
  const searched = (pair) => (words.includes(":") ? pair.join(": ") : pair[1]);
  const inLabels = data.labels.map((labels) => labels.some((pair) => isNamed(searched(pair))));
  const captioned = new Set(
    results.flatMap(({ captions }) => Object.keys(captions).filter((key) => holds(captions[key]))),
  );

  function isNamed(label) {
    return holds(label) || holds(label.replaceAll("_", " "));
  }

  const order = data.orders[data.runs.indexOf(a)];
  const items = order.length ? [...new Set([...order.map((at) => data.items[at]), ...data.items])] : data.items;
  return items.filter((item) => {
    const [first, second] = results.map((run) => run.answerTo(item));
    return (
      first &&
      (!wanted || item.id === wanted) &&
      inGroups[item.groups] &&
      (!verdict || first.verdict === verdict) &&
      (!verdict_b || second?.verdict === verdict_b) &&
      (!disagree || meetsComparison(first, second, selection)) &&
      (!words ||
        inLabels[item.groups] ||
        captioned.has(item.source) ||
        [item.id, item.question, data.truths[item.truth], first.reply, second?.reply].some(holds))
    );
  });
}

function offer(select, values) {
  const sorted = [...new Set(values)].sort(new Intl.Collator("en", { numeric: true }).compare);
  select.replaceChildren(new Option("any", ""), ...sorted.map((value) => new Option(value, value)));
}

function offerFilters({ data }) {
  const { a, b, score, verdict, verdict_b } = form.elements;
  offer(score, Object.keys(data.scores).filter(Boolean));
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

function drawItem(list, selection, item) {
  const article = add(list, "article");
  article.dataset.id = item.id;
  const pictures = lookUp(selection.data.pictures, item.source);
  if (pictures) drawPictures(article, item, pictures);
  drawTexts(article, selection, item);
}

function drawAnswer(parent, { verdict, reading, reply, reasoning, value }, score) {
  const line = add(parent, "p");
  add(line, "span", verdict, "mark").dataset.verdict = verdict;
  if (reading !== verdict) add(line, "span", reading);
  if (value) add(parent, "p", `${score || "Score"}: ${value}`, "value");
  if (reply) addText(parent, `Reply: ${reply}`);
  if (reasoning) addText(parent, `Reasoning: ${reasoning}`, "quiet");
}

function drawTexts(article, { data, a, b, score }, item) {
  const question = add(article, "div");
  const labels = data.labels[item.groups].map((pair) => pair.join(": "));
  add(question, "p", [item.id, ...labels].join(" · "), "quiet");
  add(question, "p", item.question);
  const truth = data.truths[item.truth];
  if (truth.length > 200) addText(question, `Truth: ${truth}`);
  else if (truth) add(add(question, "p"), "b", `Truth: ${truth}`);
  for (const run of new Set([a, b])) {
    const results = resultsOf(data, run, score);
    const side = add(article, "div");
    add(side, "p", results.name, "quiet");
    const answer = results.answerTo(item);
    const caption = lookUp(results.captions, item.source);
    if (answer) drawAnswer(side, answer, score);
    else if (data.itemsVary && caption !== undefined) add(side, "p", "This is not among the items from its caption.");
    else add(side, "p", score ? `This run has no ${score} for the item.` : "This run lacks the item.");
    if (caption) addText(side, `Caption: ${caption}`, "quiet");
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
  const cause = lookUp(CAUSES, selection.cause);
  if (cause) add(notes, "li", `Only the items on which A and B lost different amounts to ${cause} are shown.`);
  for (const note of data.notes) add(notes, "li", note);
  const shown = matching(selection);
  const pages = Math.max(1, Math.ceil(shown.length / PAGE_SIZE));
  const page = Math.max(1, Math.min(parseInt(view.get("page")) || 1, pages));
  const counts = [shown.length, resultsOf(data, selection.a, data.itemsVary ? selection.score : "").count];
  const [count, total] = counts.map((number) => number.toLocaleString("en"));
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
  return Object.fromEntries([...FILTERS, ...groups, "score", "page"].map((name) => [name, ""]));
}

// Another benchmark keeps the pair of checkpoints, and each filter that it can meet.
function keptFor(task, { a, b }) {
  const data = dataOf(document.getElementById(task).querySelector("script"));
  const kept = { item: "", score: "", cause: "", a: data.runs.includes(a) ? a : "", b: data.runs.includes(b) ? b : "" };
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
    if (["score", "disagree"].includes(target.name)) kept.cause = "";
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
