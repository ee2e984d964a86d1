// Runs as `js_on_load` of the upload form. Gradio provides `element` and `trigger`.
const input = element.querySelector("input");
const message = element.querySelector(".message");

function showMessage(text) {
  message.textContent = text;
  message.hidden = !text;
}

input.addEventListener("change", () => showMessage(""));

element.querySelector("button").addEventListener("click", () => {
  const [file] = input.files;
  if (!file) return showMessage("Choose a file first.");
  if (file.size > Number(input.dataset.maxBytes)) return showMessage(input.dataset.oversizeMessage);
  const reader = new FileReader();
  reader.onerror = () => showMessage("The file has changed or cannot be read. Choose it again.");
  reader.onload = () => {
    const content = reader.result.split(";base64,")[1] ?? "";
    trigger("submit", { name: file.name.toWellFormed(), content });
  };
  reader.readAsDataURL(file);
});
