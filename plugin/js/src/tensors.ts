import { refuse } from "./error.js";

/** For each type, its name in a safetensors file and its array. Where JavaScript lacks Float16Array, that has the bits. */
export const TYPES = {
  float32: ["F32", Float32Array],
  float64: ["F64", Float64Array],
  float16: ["F16", (globalThis as { Float16Array?: Uint16ArrayConstructor }).Float16Array ?? Uint16Array],
  int64: ["I64", BigInt64Array],
  int32: ["I32", Int32Array],
  int16: ["I16", Int16Array],
  int8: ["I8", Int8Array],
  uint64: ["U64", BigUint64Array],
  uint32: ["U32", Uint32Array],
  uint16: ["U16", Uint16Array],
  uint8: ["U8", Uint8Array],
  bool: ["BOOL", Uint8Array],
} as const;

export type TypeName = keyof typeof TYPES;
export type Values = InstanceType<(typeof TYPES)[TypeName][1]>;

/** A tensor in the host's memory, in the fields that ONNX Runtime has too. */
export interface Plain {
  type: TypeName;
  dims: readonly number[];
  data: Values;
}

export const countOf = (dims: readonly number[]): number => dims.reduce((count, size) => count * size, 1);
export const typeText = ({ type, dims }: Pick<Plain, "type" | "dims">): string => `${type}[${dims.join(", ")}]`;
export const bytesOf = (data: Values): Uint8Array => new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
export const holdsBits = ({ type, data }: { type?: string; data: unknown }): boolean =>
  type === "float16" && data instanceof Uint16Array;

export function isFinite(tensor: Plain): boolean {
  if (!tensor.type.startsWith("float")) return true;
  const values = tensor.data as Float32Array;
  return holdsBits(tensor) ? values.every((bits) => (bits & 0x7c00) !== 0x7c00) : values.every(Number.isFinite);
}

export function arrayOf(type: string, subject: string): (typeof TYPES)[TypeName][1] {
  if (!(type in TYPES)) refuse(`${subject} is ${type}, which JavaScript lacks. Export the run or the data in float32.`);
  return TYPES[type as TypeName][1];
}
