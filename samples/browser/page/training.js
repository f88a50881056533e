// All that training from JavaScript takes: run the step, and feed each next/<name> back as <name>.
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";
import { readSafetensors, writeSafetensors } from "./safetensors.js";

async function fetchBytes(url) {
  const response = await fetch(url, { cache: "no-store" });
  if (!response.ok) throw new Error(`${url}: ${response.status} ${response.statusText}`);
  return response.arrayBuffer();
}

async function fetchTensors(url) {
  const entries = readSafetensors(await fetchBytes(url));
  return Object.fromEntries(entries.map(([name, { type, data, dims }]) => [name, new ort.Tensor(type, data, dims)]));
}

function rowsOf({ type, data, dims: [rows, ...rest] }, first, last) {
  const width = data.length / rows;
  return new ort.Tensor(type, data.slice(first * width, last * width), [last - first, ...rest]);
}

export class Training {
  nextRow = 0;
  losses = [];

  // A large step keeps its fixed tensors in the files `externalData`.
  static async load(externalData) {
    return Object.assign(new Training(), {
      session: await ort.InferenceSession.create(await fetchBytes("step.onnx"), { externalData }),
      state: await fetchTensors("step.state.safetensors"),
      data: await fetchTensors("data.safetensors"),
    });
  }

  get step() {
    return Number(this.state.step?.data[0] ?? this.losses.length);
  }

  // Takes the rows in order, as `onnx-resume train --no-shuffle` does.
  async takeStep(batchSize) {
    const columns = Object.entries(this.data);
    const rows = columns[0][1].dims[0];
    const end = Math.min(this.nextRow + batchSize, rows);
    const batch = Object.fromEntries(columns.map(([name, column]) => [name, rowsOf(column, this.nextRow, end)]));
    const results = await this.session.run({ ...batch, ...this.state });
    const failed = Object.keys(results).find((name) => name.startsWith("check/") && !results[name].data[0]);
    if (failed) throw new Error(`The batch fails ${failed}, so step ${this.step + 1} was not taken. See onnx-resume inspect.`);
    const loss = results.loss.data[0];
    // A dynamic loss scale skips such a step by itself.
    if (!Number.isFinite(loss) && !this.state["loss_scale/good_steps"])
      throw new Error(`The loss is ${loss}, so step ${this.step + 1} was not taken.`);
    for (const name in this.state) this.state[name] = results[`next/${name}`];
    this.nextRow = end % rows;
    this.losses.push(loss);
  }

  stateFile() {
    return writeSafetensors(Object.entries(this.state));
  }
}
