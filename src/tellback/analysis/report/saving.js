// Figures are saved as SVG files, and tables are copied.

function saveFigure(button) {
  const svg = button.parentElement.querySelector("svg").cloneNode(true);
  for (const link of svg.querySelectorAll("a")) link.replaceWith(...link.childNodes);
  const file = new Blob([new XMLSerializer().serializeToString(svg)], { type: "image/svg+xml" });
  const name = button.dataset.save.replace(/[^\p{L}\p{N}.]+/gu, "-").slice(0, 150);
  const address = URL.createObjectURL(file);
  Object.assign(document.createElement("a"), { href: address, download: `${name}.svg` }).click();
  setTimeout(() => URL.revokeObjectURL(address), 60_000);
}

// Reports are often served over plain HTTP, where navigator.clipboard does not exist.
function copyTable(button) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", button.dataset.copy);
    event.preventDefault();
  };
  const selection = getSelection();
  selection.selectAllChildren(button);
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  selection.removeAllRanges();
  button.dataset.label ??= button.textContent;
  button.textContent = isCopied ? "Copied" : "The browser refused to copy";
  setTimeout(() => (button.textContent = button.dataset.label), 1500);
}
