// Runs as `js_on_load` of the attention panel. Gradio provides `element` and `watch`.
function showHead(input) {
  const thumbnail = input.parentElement.querySelector("img");
  const heatmap = element.querySelector(".heatmap img");
  input.checked = true;
  heatmap.src = thumbnail.src;
  heatmap.alt = thumbnail.alt;
}

element.addEventListener("change", (event) => showHead(event.target));

// Gradio updates the elements in place, so the previous selection would remain checked.
watch("value", () => {
  const firstInput = element.querySelector("input");
  if (firstInput) showHead(firstInput);
});
