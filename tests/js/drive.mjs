// Takes the calls that its arguments list, and prints what each gives.
import { readFile, writeFile } from "node:fs/promises";

import { ResumeError, Trainer, loadTensors } from "onnx-resume";

const [runtime, path, calls] = process.argv.slice(2);
const ort = await import(runtime);
let trainer;

const actions = {
  async train(data, options) {
    const losses = [];
    for await (const { loss } of trainer.train(await loadTensors(data), options)) losses.push(loss);
    return losses;
  },
  async abort(data, options) {
    const stopper = new AbortController();
    for await (const result of trainer.train(await loadTensors(data), { ...options, signal: stopper.signal })) {
      if (result.step % 3 === 0) stopper.abort();
    }
    return trainer.stepCount;
  },
  step: (batch) => trainer.step(batch),
  together: async (batch) => (await Promise.all([trainer.step(batch), trainer.step(batch)])).map(({ loss }) => loss),
  evaluate: async (data, options) => trainer.evaluate(await loadTensors(data), options),
  save: async (file) => writeFile(file, await trainer.save()),
  restore: async (file) => trainer.restore(await readFile(file)),
  count: () => trainer.stepCount,
};

const results = [];
for (const [name, ...given] of JSON.parse(calls)) {
  try {
    trainer ??= await Trainer.open(ort, path, { session: { logSeverityLevel: 4 } });
    results.push((await actions[name](...given)) ?? null);
  } catch (error) {
    if (!(error instanceof ResumeError)) throw error;
    results.push(error.message);
  }
}
await trainer?.release();
console.log(JSON.stringify(results));
