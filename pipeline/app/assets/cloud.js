// Draws the point cloud with a z-buffer on a 2D canvas, so it needs neither WebGL nor a library.
// Runs when the component loads. Gradio provides `element`, `props` and `watch`.
const RECORD_BYTES = 15; // float32 x, y, z and uint8 red, green, blue
const INITIAL_VIEW = { yaw: -0.4, pitch: 0.25, zoom: 1 };
const ARROW_STEPS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

let positions = new Float32Array();
let colours = new Uint32Array();
let view = { ...INITIAL_VIEW };
let isFrameRequested = false;
let lastPointer = null;

// Decodes `props.value`, and normalises the positions so that most of them lie in the unit sphere.
function loadCloud() {
  const bytes = Uint8Array.from(atob(props.value ?? ""), (character) => character.charCodeAt(0));
  const records = new DataView(bytes.buffer);
  const count = bytes.length / RECORD_BYTES;
  positions = new Float32Array(3 * count);
  colours = new Uint32Array(count);
  for (let index = 0; index < count; index++) {
    const offset = index * RECORD_BYTES;
    for (let axis = 0; axis < 3; axis++) positions[3 * index + axis] = records.getFloat32(offset + 4 * axis, true);
    colours[index] = 0xff000000 | (bytes[offset + 14] << 16) | (bytes[offset + 13] << 8) | bytes[offset + 12];
  }
  const ranges = [0, 1, 2].map((axis) => {
    const sorted = positions.filter((_, index) => index % 3 === axis).sort();
    return [sorted[Math.floor(0.05 * count)], sorted[Math.floor(0.9 * count)]];
  });
  const centre = ranges.map(([low, high]) => (low + high) / 2);
  const radius = Math.hypot(...ranges.map(([low, high]) => high - low)) / 2 || 1;
  positions = positions.map((value, index) => (value - centre[index % 3]) / radius);
  view = { ...INITIAL_VIEW };
  requestFrame();
}

function drawCloud() {
  isFrameRequested = false;
  const canvas = element.querySelector("canvas");
  const { width, height } = canvas;
  const image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  const depths = new Float32Array(width * height).fill(Infinity);
  const [cosYaw, sinYaw] = [Math.cos(view.yaw), Math.sin(view.yaw)];
  const [cosPitch, sinPitch] = [Math.cos(view.pitch), Math.sin(view.pitch)];
  const focal = 1.45 * height * view.zoom;
  const pointSize = Math.min(12, Math.ceil((900 * view.zoom) / Math.sqrt(colours.length + 1)));
  for (let index = 0; index < colours.length; index++) {
    const [x, y, z] = [positions[3 * index], positions[3 * index + 1], positions[3 * index + 2]];
    const turnedZ = sinYaw * x + cosYaw * z;
    const depth = sinPitch * y + cosPitch * turnedZ + 2.5;
    const left = Math.round(width / 2 + (focal * (cosYaw * x - sinYaw * z)) / depth);
    const top = Math.round(height / 2 + (focal * (cosPitch * y - sinPitch * turnedZ)) / depth);
    if (depth < 0.1 || left < 0 || top < 0 || left > width - pointSize || top > height - pointSize) continue;
    for (let row = top; row < top + pointSize; row++) {
      for (let pixel = row * width + left; pixel < row * width + left + pointSize; pixel++) {
        if (depth < depths[pixel]) {
          depths[pixel] = depth;
          pixels[pixel] = colours[index];
        }
      }
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function requestFrame() {
  if (!isFrameRequested) requestAnimationFrame(drawCloud);
  isFrameRequested = true;
}

function rotateView(yawStep, pitchStep) {
  view.yaw += yawStep;
  view.pitch = Math.min(Math.max(view.pitch + pitchStep, -Math.PI / 2), Math.PI / 2);
  requestFrame();
}

element.addEventListener("pointerdown", (event) => {
  if (!event.target.matches("canvas")) return;
  event.target.setPointerCapture(event.pointerId);
  lastPointer = event;
});
element.addEventListener("pointermove", (event) => {
  if (!lastPointer) return;
  rotateView((event.clientX - lastPointer.clientX) / 150, (event.clientY - lastPointer.clientY) / 150);
  lastPointer = event;
});
element.addEventListener("lostpointercapture", () => (lastPointer = null));
element.addEventListener("keydown", (event) => {
  if (!Object.hasOwn(ARROW_STEPS, event.key)) return;
  event.preventDefault();
  rotateView(...ARROW_STEPS[event.key].map((step) => step / 10));
});
element.addEventListener("wheel", (event) => {
  if (!event.target.matches("canvas:focus")) return; // the page scrolls until the canvas is clicked
  event.preventDefault();
  view.zoom = Math.min(Math.max(view.zoom * Math.exp(-event.deltaY / 600), 0.3), 5);
  requestFrame();
});

watch("value", loadCloud);
loadCloud();
