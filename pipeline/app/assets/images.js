// Runs when the image component loads. Gradio provides `element` and `trigger`.
element.addEventListener("click", (event) => {
  if (!event.target.matches("img.view")) return;
  const box = event.target.getBoundingClientRect();
  const clampFraction = (value) => Math.min(Math.max(value, 0), 1);
  trigger("select", {
    x: clampFraction((event.clientX - box.left) / box.width),
    y: clampFraction((event.clientY - box.top) / box.height),
  });
});
