import type { InferenceSession, InferenceSessionFactory, Tensor, TensorConstructor } from "onnxruntime-common";

import type { Columns } from "./batches.js";
import { messageOf, refuse } from "./error.js";
import { beside, type Read, readBytes } from "./files.js";
import { type Outline, outlineOf } from "./outline.js";

/** The module onnxruntime-web, onnxruntime-web/webgpu or onnxruntime-node. */
export interface Runtime {
  InferenceSession: InferenceSessionFactory;
  Tensor: TensorConstructor;
}

export type Tensors = Record<string, Tensor>;

export const scalarOf = (tensor: Tensor): number => Number(tensor.data[0]);

export function tensorsOf(ort: Runtime, plain: Columns): Tensors {
  const make = ort.Tensor as new (type: string, data: unknown, dims: readonly number[]) => Tensor;
  return Object.fromEntries(
    Object.entries(plain).map(([name, { type, data, dims }]) => [name, new make(type, data, dims)]),
  );
}

/** A step or its evaluation model, on ONNX Runtime. */
export class LoweredModel {
  private constructor(
    private readonly ort: Runtime,
    readonly outline: Outline,
    readonly session: InferenceSession,
  ) {}

  static async open(
    ort: Runtime,
    location: string,
    optionsFor: (outline: Outline) => InferenceSession.SessionOptions,
    read?: Read,
    remedy?: string,
  ): Promise<LoweredModel> {
    const bytes = await readBytes(location, read, remedy);
    const outline = outlineOf(bytes, location);
    const external = async (path: string) => ({
      path,
      data: await readBytes(
        beside(location, () => path),
        read,
      ),
    });
    const options = { externalData: await Promise.all(outline.externalFiles.map(external)), ...optionsFor(outline) };
    try {
      return new LoweredModel(ort, outline, await ort.InferenceSession.create(bytes, options));
    } catch (error) {
      return refuse(`ONNX Runtime cannot load ${location}: ${messageOf(error)}`, error);
    }
  }

  /** Refuses a batch that fails one of the model's checks. */
  async run(batch: Columns, state: Tensors, subject: string): Promise<Tensors> {
    const given = { ...state, ...tensorsOf(this.ort, batch) };
    const feeds = Object.fromEntries(
      this.session.inputNames.filter((name) => name in given).map((name) => [name, given[name]]),
    );
    const results = await this.session.run(feeds).catch((error: unknown) => {
      // A check on the batch's values fails in a node that has its message for a name.
      const cause = /Name:'batch\/\w+: (.*)' Status/.exec(messageOf(error))?.[1];
      const unknown = `check that the labels and ids are in range, and that the arrays fit each other. The cause: ${messageOf(error)}`;
      return refuse(`${subject}: ${cause ?? unknown}`, error);
    });
    const failed = this.outline.outputs.find((name) => name.startsWith("check/") && !scalarOf(results[name]));
    if (!failed) return results;
    for (const tensor of Object.values(results)) tensor.dispose();
    return refuse(`${subject}: ${this.outline.metadata[failed]}`);
  }
}
