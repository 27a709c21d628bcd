// The item browser. Everything from the data goes in through textContent, so it stays text.
const PAGE_SIZE = 10;

function add(parent, tag, text, className) {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text ?? "";
  element.dir = "auto";
  if (className) element.className = className;
  return element;
}

function lookUp(table, key) {
  return Object.hasOwn(table, key) ? table[key] : "";
}

function disagree(first, second) {
  if (!first || !second) return false;
  return first[0] !== second[0] || (first[0] === "rated" && first[1] !== second[1]);
}

function drawItem(list, data, item, runs) {
  const article = add(list, "article");
  const thumbnail = lookUp(data.thumbnails, item.source);
  if (thumbnail) Object.assign(add(article, "img"), { src: thumbnail, alt: item.source });
  const question = add(article, "div");
  add(question, "p", [item.id, ...item.groups].join(" · "), "quiet");
  add(question, "p", item.question);
  if (item.truth) add(question, "p", `Truth: ${item.truth}`, "verdict");
  for (const run of runs.filter((run) => item.answers[run])) {
    const [verdict, reading, reply, reasoning] = item.answers[run];
    const answer = add(article, "div");
    add(answer, "p", data.runs[run], "quiet");
    const line = add(answer, "p");
    add(line, "span", verdict, "mark").dataset.verdict = verdict;
    add(line, "span", reading);
    if (reply) add(answer, "p", `Reply: ${reply}`);
    if (reasoning) add(answer, "p", `Reasoning: ${reasoning}`, "quiet");
    const caption = lookUp(data.captions[run], item.source);
    if (caption) add(answer, "p", `Caption: ${caption}`, "quiet");
  }
}

function start(root) {
  const data = JSON.parse(root.querySelector("script").textContent);
  const form = root.querySelector("form");
  const { search, group, verdict, a, b } = form.elements;
  const offer = (select, values) => {
    for (const value of [...new Set(values)].sort()) select.add(new Option(value, value));
  };
  offer(group, data.items.flatMap((item) => item.groups));
  offer(verdict, data.items.flatMap((item) => item.answers.filter(Boolean).map((x) => x[0])));
  data.runs.forEach((name, run) => [a, b].forEach((select) => select.add(new Option(name, run))));
  b.value = Math.min(1, data.runs.length - 1);
  let page = 0;

  function draw() {
    const runs = [...new Set([Number(a.value), Number(b.value)])];
    const words = search.value.trim().toLowerCase();
    const texts = (item) => [
      item.id,
      item.question,
      ...runs.flatMap((run) => [item.answers[run]?.[2] ?? "", lookUp(data.captions[run], item.source)]),
    ];
    const shown = data.items.filter(
      (item) =>
        (!group.value || item.groups.includes(group.value)) &&
        (!verdict.value || item.answers[a.value]?.[0] === verdict.value) &&
        (!form.elements.disagree.checked || disagree(item.answers[a.value], item.answers[b.value])) &&
        (!words || texts(item).some((text) => text.toLowerCase().includes(words))),
    );
    const pages = Math.max(1, Math.ceil(shown.length / PAGE_SIZE));
    page = Math.max(0, Math.min(page, pages - 1));
    root.querySelector("output").textContent =
      `${shown.length} of ${data.items.length} items, page ${page + 1} of ${pages}`;
    const list = root.querySelector(".items");
    list.replaceChildren();
    for (const item of shown.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE)) {
      drawItem(list, data, item, runs);
    }
  }

  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    page = 0;
    draw();
  });
  for (const button of root.querySelectorAll("button")) {
    button.addEventListener("click", () => {
      page += Number(button.dataset.turn);
      draw();
    });
  }
  draw();
}

document.querySelectorAll(".browser").forEach(start);
