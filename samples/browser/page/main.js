import { Training } from "./training.js";

const element = (id) => document.getElementById(id);
const form = document.querySelector("form");

function show({ losses, step }) {
  const last = losses.length > 0 ? `, loss ${losses.at(-1).toPrecision(4)}` : "";
  element("status").textContent = `At step ${step}${last}`;
  const finite = losses.filter(Number.isFinite);
  if (finite.length === 0) return;
  const [low, high] = [finite.reduce((a, b) => Math.min(a, b), 0), finite.reduce((a, b) => Math.max(a, b), 0)];
  const point = (loss, i) => `${60 + (720 * i) / (finite.length - 1 || 1)},${280 - (260 * (loss - low)) / (high - low || 1)}`;
  element("curve").setAttribute("points", finite.map(point).join(" "));
  const labels = { top: high.toPrecision(3), bottom: low && low.toPrecision(3), first: step - losses.length + 1, last: step };
  for (const [id, text] of Object.entries(labels)) element(id).textContent = text;
}

async function whileBusy(work) {
  element("train").disabled = element("download").disabled = true;
  try {
    await work();
  } catch (error) {
    element("status").textContent = `Stopped: ${error.message ?? error}`;
  }
  element("train").disabled = element("download").disabled = !window.training;
}

form.onsubmit = (event) => {
  event.preventDefault();
  whileBusy(async () => {
    const batchSize = form.batchSize.valueAsNumber;
    for (let left = form.steps.valueAsNumber; left > 0; --left) {
      await window.training.takeStep(batchSize);
      show(window.training);
      await new Promise((resume) => setTimeout(resume)); // Lets the page draw.
    }
  });
};

element("download").onclick = () => {
  const href = URL.createObjectURL(window.training.stateFile());
  Object.assign(document.createElement("a"), { href, download: "state.safetensors" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
};

whileBusy(async () => {
  window.training = await Training.load(await (await fetch("external-data.json", { cache: "no-store" })).json());
  show(window.training);
});
