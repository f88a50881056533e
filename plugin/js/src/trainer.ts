import type { InferenceSession } from "onnxruntime-common";

import { type Columns, columnsOf, type Data, fixedBatchSize, requireBatchSize, rowCount, rowsOf } from "./batches.js";
import { refuse } from "./error.js";
import { beside, type Read, readBytes } from "./files.js";
import { LoweredModel, type Runtime, scalarOf, type Tensors, tensorsOf } from "./model.js";
import { checksumOf, epochOrder, goingOn, type Position } from "./order.js";
import type { Outline } from "./outline.js";
import { readSafetensors, type Safetensors, writeSafetensors } from "./safetensors.js";
import { isFinite, type Plain, typeText } from "./tensors.js";

export type { Runtime };

export interface OpenOptions {
  /** For ONNX Runtime, such as `{ executionProviders: ["webgpu"] }`. */
  session?: InferenceSession.SessionOptions;
  /** In place of `fetch` and of the file system, as for files that the user has picked. */
  read?: Read;
}

export interface TrainOptions {
  batchSize: number;
  /** It stops at whichever comes first. With neither, after one epoch. */
  steps?: number;
  epochs?: number;
  /** True by default. */
  shuffle?: boolean;
  /** For shuffling. By default the run's. */
  seed?: number;
  /** Stops it after the step under way. */
  signal?: AbortSignal;
}

export interface StepResult {
  /** How many steps the run has taken, with this one. */
  step: number;
  /** Before the update. NaN for a run without a graph. */
  loss: number;
  /** Whether a dynamic loss scale has left the weights as they were. */
  skipped: boolean;
}

interface Moment {
  state: Tensors;
  step: number;
  position?: Position;
}

const [POSITION, SEED] = ["onnx_resume.data_position", "dropout/seed"];
const TAKES_NAN = "onnx_resume.takes_nan";
const [SCALE, GOOD_STEPS, ALL_FINITE] = ["loss_scale/scale", "loss_scale/good_steps", "check/all_finite"];
// Those of `onnx-resume train`.
const [MOST_SKIPPED_IN_A_ROW, LEAST_LOSS_SCALE, HARMLESS_LOSS_SCALE] = [50, 2 ** -20, 2 ** 64];
const NOT_FINITE = "Check the data for NaN and infinity, or lower the learning rate.";

const withEnding = (location: string, ending: string): string =>
  beside(location, (name) => name.replace(/(\.[^.]*)?$/, ending));

/** The state can stay on a GPU if the step itself finds out whether it is finite. */
function keepingStateOnGpu(
  outline: Outline,
  state: Columns,
  given: InferenceSession.SessionOptions = {},
): InferenceSession.SessionOptions {
  const names = (given.executionProviders ?? []).map((each) => (typeof each === "string" ? each : each.name));
  if (
    names[0] !== "webgpu" ||
    !("navigator" in globalThis && "gpu" in navigator) ||
    !outline.outputs.includes(ALL_FINITE)
  )
    return given;
  const large = Object.entries(state).filter(
    ([, { type, dims, data }]) => type === "float32" && dims.length > 0 && data.length > 0,
  );
  return {
    preferredOutputLocation: Object.fromEntries(large.map(([name]) => [`next/${name}`, "gpu-buffer"])),
    ...given,
  };
}

/** Trains a step from `onnx-resume lower`. Calls take turns, and one that fails leaves the state as it was. */
export class Trainer {
  #now: Moment = { state: {}, step: 0 };
  // Before the steps that were skipped in a row.
  #before?: Moment;
  #scaleMayBeTooLarge = false;
  #evaluation?: LoweredModel;
  #queue: Promise<unknown> = Promise.resolve();
  readonly #kinds: Record<string, { text: string; isFinite: boolean }>;
  readonly #metadata: Record<string, string>;

  private constructor(
    private readonly ort: Runtime,
    private readonly location: string,
    private readonly options: OpenOptions,
    private readonly model: LoweredModel,
    start: Safetensors,
  ) {
    const kinds = Object.entries(start.tensors).map(
      ([name, each]) => [name, { text: typeText(each), isFinite: isFinite(each) }] as const,
    );
    this.#kinds = Object.fromEntries(kinds);
    this.#metadata = start.metadata;
    this.#take(start);
  }

  /** `step` is a path or a URL. Its state and its external data lie beside it. */
  static async open(ort: Runtime, step: string | URL, options: OpenOptions = {}): Promise<Trainer> {
    const location = String(step);
    const remedy = "`onnx-resume lower` writes it next to the step.";
    const start = readSafetensors(await readBytes(withEnding(location, ".state.safetensors"), options.read, remedy));
    const optionsFor = (outline: Outline) => {
      const assigned = outline.outputs.filter((name) => name.startsWith("next/"));
      if (
        assigned.length !== Object.keys(start.tensors).length ||
        assigned.some((name) => !(name.slice(5) in start.tensors))
      ) {
        refuse(`the state beside ${location} is that of another step. Lower the run again.`);
      }
      return keepingStateOnGpu(outline, start.tensors, options.session);
    };
    return new Trainer(ort, location, options, await LoweredModel.open(ort, location, optionsFor, options.read), start);
  }

  /** How many steps the run has taken. */
  get stepCount(): number {
    return this.#now.step;
  }

  /** The only batch size that the step takes, if its shapes are fixed. */
  get fixedBatchSize(): number | undefined {
    return fixedBatchSize(this.model.outline.batch);
  }

  /** One step on one batch. */
  async step(batch: Data): Promise<StepResult> {
    const { batch: inputs, outputs } = this.model.outline;
    const columns = columnsOf(batch, inputs);
    // The gradients for a run without a graph have no rows.
    if (outputs.includes("loss")) requireBatchSize(inputs, rowCount(columns), rowCount(columns));
    return this.#inTurn(() => this.#step(columns, this.#now.position));
  }

  /** Steps through the data in batches. With the same data and settings, the next call resumes where this one ends. */
  async *train(data: Data, options: TrainOptions): AsyncGenerator<StepResult, void> {
    const { batchSize, steps, epochs, shuffle = true, signal } = options;
    for (const [name, value] of Object.entries({ steps, epochs, seed: options.seed })) {
      const isWhole = Number.isSafeInteger(value) || (value === Infinity && name !== "seed");
      if (value !== undefined && !(isWhole && value >= 0))
        refuse(`${name} is ${value}. Give a whole number from 0 on.`);
    }
    const columns = columnsOf(data, this.model.outline.batch);
    const rows = rowCount(columns);
    requireBatchSize(this.model.outline.batch, rows, batchSize);
    const perEpoch = Math.ceil(rows / batchSize);
    const total = Math.min(steps ?? Infinity, (epochs ?? (steps === undefined ? 1 : Infinity)) * perEpoch);
    const seed = options.seed ?? this.#now.position?.seed ?? Number(this.#metadata[SEED] ?? 0);
    const settings = { data: await checksumOf(columns), batch_size: batchSize, shuffle, seed };

    let epoch: { firstStep: number; order: Uint32Array } | undefined;
    const stepOnNextRows = (): Promise<StepResult> => {
      const position = goingOn(this.#now.position, { ...settings, step: this.#now.step, batch: 0 });
      const { step, batch } = position;
      if (epoch?.firstStep !== step - batch) epoch = { firstStep: step - batch, order: epochOrder(rows, position) };
      const own = rowsOf(columns, epoch.order.subarray(batch * batchSize, (batch + 1) * batchSize));
      return this.#step(own, { ...position, step: step + 1, batch: (batch + 1) % perEpoch });
    };
    let [done, skipped] = [0, 0];
    for (; done < total && !signal?.aborted; ++done) {
      const result = await this.#inTurn(stepOnNextRows);
      skipped += Number(result.skipped);
      yield result;
    }
    if (done > 1 && skipped === done && !this.#scaleMayBeTooLarge) await this.#inTurn(() => this.#undoSkippedSteps());
  }

  /** The loss on held-out data, and the accuracy where it applies. It needs the file from `onnx-resume lower --eval`. */
  async evaluate(data: Data, { batchSize = this.fixedBatchSize ?? 32 } = {}): Promise<Record<string, number>> {
    return this.#inTurn(async () => {
      const [location, remedy] = [withEnding(this.location, ".eval.onnx"), "Lower the run with --eval."];
      this.#evaluation ??= await LoweredModel.open(
        this.ort,
        location,
        () => this.options.session ?? {},
        this.options.read,
        remedy,
      );
      const { batch: inputs, outputs } = this.#evaluation.outline;
      const columns = columnsOf(data, inputs);
      const rows = rowCount(columns);
      requireBatchSize(inputs, rows, batchSize);
      const labels = outputs.filter((name) => name.startsWith("correct/")).map((name) => name.slice("correct/".length));
      const totals = Object.fromEntries([...outputs, "rows"].map((name) => [name, 0]));
      for (let first = 0, count: number; first < rows; first += count) {
        // A graph that was captured in training may not take a single row.
        const joinsLast = rows - first === batchSize + 1 && batchSize > 1;
        count = Math.min(rows - first, batchSize + Number(joinsLast));
        const batch = rowsOf(
          columns,
          Array.from({ length: count }, (_, row) => first + row),
        );
        const results = await this.#evaluation.run(batch, this.#now.state, `rows ${first} to ${first + count - 1}`);
        // The mean over no labels is NaN.
        if (
          labels.length === 1 &&
          scalarOf(results[`counted/${labels[0]}`]) === 0 &&
          Number.isNaN(scalarOf(results.loss))
        )
          continue;
        for (const name of outputs) totals[name] += scalarOf(results[name]) * (name === "loss" ? count : 1);
        totals.rows += count;
      }
      const accuracy = (name: string) =>
        [
          labels.length > 1 ? `accuracy_${name}` : "accuracy",
          totals[`correct/${name}`] / totals[`counted/${name}`],
        ] as const;
      return { loss: totals.loss / totals.rows, ...Object.fromEntries(labels.map(accuracy)) };
    });
  }

  /** The weights, the optimizer state and the place in the data, as safetensors for `restore` or `onnx-resume update`. */
  async save(): Promise<Uint8Array> {
    return this.#inTurn(async () => {
      const { state, step, position } = this.#now;
      const tensors: Columns = {};
      for (const [name, tensor] of Object.entries(state)) {
        tensors[name] = { type: tensor.type, dims: tensor.dims, data: await tensor.getData(true) } as Plain;
      }
      return writeSafetensors(tensors, {
        step: String(step),
        ...(position && { [POSITION]: JSON.stringify(position) }),
      });
    });
  }

  async restore(saved: Uint8Array | ArrayBuffer): Promise<void> {
    const file = readSafetensors(saved);
    for (const name of new Set([...Object.keys(this.#kinds), ...Object.keys(file.tensors)])) {
      const [own, given] = [this.#kinds[name], file.tensors[name]];
      if (!own || !given || own.text !== typeText(given)) {
        refuse(
          `'${name}' is ${given ? typeText(given) : "absent"} in the state, and ${own?.text ?? "absent"} in the step. Give a state of this run.`,
        );
      }
      if (own.isFinite && !isFinite(given)) refuse(`'${name}' holds NaN or infinity. Give an earlier state.`);
    }
    return this.#inTurn(() => this.#take(file));
  }

  /** Frees the sessions and the memory on the GPU. */
  async release(): Promise<void> {
    return this.#inTurn(async () => {
      this.#moveTo({ state: {}, step: this.#now.step });
      await Promise.all([this.model.session.release(), this.#evaluation?.session.release()]);
    });
  }

  #inTurn<Result>(work: () => Result | Promise<Result>): Promise<Result> {
    const result = this.#queue.then(work);
    this.#queue = result.catch(() => undefined);
    return result;
  }

  #take({ tensors, metadata }: Safetensors): void {
    const position = metadata[POSITION] ? (JSON.parse(metadata[POSITION]) as Position) : undefined;
    this.#moveTo({
      state: tensorsOf(this.ort, tensors),
      step: Number(tensors.step?.data[0] ?? metadata.step ?? 0),
      position,
    });
  }

  #moveTo(now: Moment, before?: Moment): void {
    for (const old of new Set([this.#now, this.#before])) {
      if (old && old !== now && old !== before) for (const tensor of Object.values(old.state)) tensor.dispose();
    }
    [this.#now, this.#before] = [now, before];
  }

  async #step(batch: Columns, position?: Position): Promise<StepResult> {
    const [old, step] = [this.#now.state, this.#now.step + 1];
    const results = await this.model.run(batch, old, `step ${step} was not taken`);
    const state = Object.fromEntries(Object.keys(old).map((name) => [name, results[`next/${name}`]]));
    const [loss, hasDynamicScale] = [results.loss && scalarOf(results.loss), GOOD_STEPS in old];
    if (results.loss && !Number.isFinite(loss) && !(TAKES_NAN in this.model.outline.metadata))
      refuse(`step ${step} was not taken: the loss is ${loss}. ${NOT_FINITE}`);
    for (const [name, tensor] of ALL_FINITE in results ? [] : Object.entries(state)) {
      if (!this.#kinds[name].isFinite || isFinite(tensor as unknown as Plain)) continue;
      this.#moveTo(this.#before ?? this.#now);
      refuse(`step ${step} was not taken: the update would put NaN or infinity into '${name}'. ${NOT_FINITE}`);
    }
    const [scale, oldScale] = hasDynamicScale ? [scalarOf(state[SCALE]), scalarOf(old[SCALE])] : [1, 1];
    // The count of good steps also starts anew when the scale grows, or is as large as it can be.
    const skipped =
      hasDynamicScale &&
      scalarOf(state[GOOD_STEPS]) === 0 &&
      (scale < oldScale || (scale === oldScale && scale < HARMLESS_LOSS_SCALE));
    this.#moveTo({ state, step, position }, skipped ? (this.#before ?? this.#now) : undefined);
    this.#scaleMayBeTooLarge = Number.isFinite(loss) && scale >= HARMLESS_LOSS_SCALE;
    if (this.#before && (step - this.#before.step >= MOST_SKIPPED_IN_A_ROW || scale < LEAST_LOSS_SCALE))
      this.#undoSkippedSteps();
    return { step, loss: loss ?? NaN, skipped };
  }

  #undoSkippedSteps(): never {
    this.#moveTo(this.#before ?? this.#now);
    refuse(
      `the gradients are not finite, and lowering the loss scale does not help. The steps that were skipped in a row are undone. ${NOT_FINITE}`,
    );
  }
}
