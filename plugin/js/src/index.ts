export type { Data } from "./batches.js";
export { ResumeError } from "./error.js";
export type { Read } from "./files.js";
export { loadTensors, readSafetensors, writeSafetensors } from "./safetensors.js";
export type { Plain, TypeName } from "./tensors.js";
export { Trainer } from "./trainer.js";
export type { OpenOptions, Runtime, StepResult, TrainOptions } from "./trainer.js";
