// An enlarged picture, with its item's question and replies beside it.
const dialog = document.querySelector("dialog");
let zoomed;

function drawZoom(selection, view) {
  const [, number, id] = view.get("zoom")?.match(/^(\d+):(.*)$/s) ?? [];
  const { items, pictures } = selection.data;
  const item = id && (items.find((one) => one.id === id) ?? items.find((one) => one.source === id));
  const all = item && lookUp(pictures, item.source);
  const picture = all?.[number - 1];
  zoomed = picture && { number: Number(number), count: all.length, id };
  if (!picture) return dialog.close();
  document.getElementById("zoomed").textContent = [`Item ${item.id}`, picture[0]].filter(Boolean).join(" · ");
  dialog.querySelector("img").src = imageAt(picture[1]);
  showWhole(false);
  for (const button of dialog.querySelectorAll("[data-step]")) button.hidden = all.length < 2;
  dialog.querySelector("aside").replaceChildren();
  drawTexts(dialog.querySelector("aside"), selection, item);
  if (dialog.open) return;
  dialog.showModal();
  document.getElementById("close").focus();
}

function showWhole(isWhole) {
  dialog.querySelector("img").classList.toggle("whole", isWhole);
  document.getElementById("size").textContent = isWhole ? "Fit" : "Full size";
}

function stepZoom(step) {
  const { number, count, id } = zoomed;
  const next = ((number - 1 + step + count) % count) + 1;
  go({ zoom: `${next}:${id}` }, { replace: true, state: history.state });
}

function listenToZoom() {
  dialog.addEventListener("click", ({ target }) => {
    if (target.tagName === "IMG" || target.id === "size") showWhole(!dialog.querySelector(".whole"));
    else if (target.dataset.step) stepZoom(Number(target.dataset.step));
    else if (target === dialog || target.id === "close") dialog.close();
  });
  dialog.addEventListener("keydown", (event) => {
    const step = lookUp({ ArrowLeft: -1, ArrowRight: 1 }, event.key);
    // At full size the arrows scroll, and with Alt they are the browser's.
    if (step && !event.altKey && !dialog.querySelector(".whole")) stepZoom(step);
  });
  // Closing undoes the step that opened it, so that Back does not seem to do nothing.
  dialog.addEventListener("close", () => {
    if (dialog.open || !currentView().has("zoom")) return;
    if (history.state === "zoomed") history.back();
    else go({ zoom: "" }, { replace: true });
  });
}
