import { Trainer, loadTensors } from "onnx-resume";

import { drawCurve } from "./curve.js";
import { openProgress } from "./progress.js";

const SAVE_EVERY_MS = 1000;
const element = (id) => document.getElementById(id);
const form = document.querySelector("form");

const { runId, webgpu } = await (await fetch("site.json", { cache: "no-cache" })).json();
const ort = await import(webgpu ? "onnxruntime-web/webgpu" : "onnxruntime-web/wasm");
const trainer = await Trainer.open(ort, "step.onnx", { session: { executionProviders: [webgpu ? "webgpu" : "wasm"] } });
const [data, progress, start] = [
  await loadTensors("data.safetensors"),
  await openProgress(runId),
  await trainer.save(),
];
window.trainer = trainer; // To try it in the console.
let results = [];
let stopper;

function show(problem) {
  // Steps that were skipped in a row may have been undone.
  window.results = results = results.filter(({ step }) => step <= trainer.stepCount);
  const last = results.at(-1);
  const outcome = !last ? "" : last.skipped ? ", which was skipped" : `, loss ${last.loss.toPrecision(4)}`;
  element("status").textContent =
    `At step ${trainer.stepCount}${outcome}${problem ? `. Stopped: ${problem.message}` : ""}`;
  drawCurve(results);
}

function enable({ isTraining }) {
  for (const button of document.querySelectorAll("button")) button.disabled = isTraining !== (button.id === "stop");
}

async function save() {
  await progress.save({ state: await trainer.save(), results, batchSize: form.batchSize.value });
}

async function train() {
  stopper = new AbortController();
  const options = { batchSize: form.batchSize.valueAsNumber, steps: form.steps.valueAsNumber, signal: stopper.signal };
  let savedAt = performance.now();
  try {
    for await (const result of trainer.train(data, { ...options, shuffle: false })) {
      results.push(result);
      show();
      if (performance.now() - savedAt > SAVE_EVERY_MS && !result.skipped) {
        await save();
        savedAt = performance.now();
      }
      await new Promise((resume) => setTimeout(resume)); // Lets the page draw, and take a click.
    }
  } finally {
    show();
    await save();
  }
}

form.onsubmit = async (event) => {
  event.preventDefault();
  enable({ isTraining: true });
  await train().catch(show);
  enable({ isTraining: false });
};

element("stop").onclick = () => stopper.abort();

element("reset").onclick = async () => {
  if (!confirm("Discard the steps that were taken in this browser?")) return;
  await Promise.all([trainer.restore(start), progress.forget()]).then(() => show(), show);
};

element("download").onclick = async () => {
  const href = URL.createObjectURL(new Blob([await trainer.save()]));
  Object.assign(document.createElement("a"), { href, download: "state.safetensors" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
};

const saved = await progress.load();
if (saved) await trainer.restore(saved.state);
results = saved?.results ?? [];
form.batchSize.value = trainer.fixedBatchSize ?? saved?.batchSize ?? form.batchSize.value;
show();
enable({ isTraining: false });
