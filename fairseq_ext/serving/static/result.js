// Runs as `js_on_load` of each result panel. Gradio provides `element` and `trigger`.
const actions = {
  attention(button) {
    const { source, translation, sourceLang, targetLang } = button.dataset;
    trigger("select", { source, translation, sourceLang, targetLang });
  },
  copy() {
    // navigator.clipboard is undefined on plain HTTP, except on loopback.
    getSelection().selectAllChildren(element.querySelector(".full-text"));
    document.execCommand("copy");
  },
  download(button) {
    const link = document.createElement("a");
    const bytes = Uint8Array.from(atob(button.dataset.content), (byte) => byte.charCodeAt(0));
    link.href = URL.createObjectURL(new Blob([bytes], { type: "text/plain;charset=utf-8" }));
    link.download = button.dataset.name;
    link.click();
    URL.revokeObjectURL(link.href);
  },
  stop() {
    trigger("stop");
  },
};

element.addEventListener("click", (event) => {
  const button = event.target.closest("[data-action]");
  if (button) actions[button.dataset.action](button);
});

// Highlight the source span of the word under the pointer.
element.addEventListener("pointerover", (event) => {
  CSS.highlights?.delete("aligned-source");
  const word = event.target.closest("[data-source-start]");
  if (!word || !CSS.highlights) return;
  const node = word.closest(".sentence").querySelector(".source").firstChild;
  // The server counts code points, and a Range counts UTF-16 code units.
  const convertOffset = (offset) => Array.from(node.data).slice(0, offset).join("").length;
  const range = new Range();
  range.setStart(node, convertOffset(Number(word.dataset.sourceStart)));
  range.setEnd(node, convertOffset(Number(word.dataset.sourceEnd)));
  CSS.highlights.set("aligned-source", new Highlight(range));
});
