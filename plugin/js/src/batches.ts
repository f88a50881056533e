// Finds, checks and casts the arrays for a step, as `onnx-resume train` does.
import { refuse } from "./error.js";
import { arrayOf, countOf, holdsBits, type Plain, type TypeName, typeText, type Values } from "./tensors.js";

type Numbers = ArrayLike<number | bigint | boolean>;

/** By name: a flat list of one value for each row, or row-major `data` with its `dims`, as in an `ort.Tensor`. */
export type Data = Record<string, Numbers | { data: Numbers; dims: readonly number[]; type?: string }>;

/** An input of the step. -1 is any size. */
export interface Wanted {
  name: string;
  alias?: string;
  type: TypeName;
  shape?: number[];
}

export type Columns = Record<string, Plain>;

function fittedDims(given: readonly number[], { type, shape }: Wanted, subject: string): readonly number[] {
  if (!shape) return given;
  const dims = [...given];
  // As in Keras, a last axis of length 1 may be there or not.
  if (dims.length > 0 && dims.length + 1 === shape.length && shape.at(-1) === 1) dims.push(1);
  if (dims.length === shape.length + 1 && dims.at(-1) === 1) dims.pop();
  if (dims.length !== shape.length || shape.some((size, axis) => axis > 0 && size >= 0 && size !== dims[axis])) {
    const needed = typeText({ type, dims: shape }).replaceAll("-1", "?");
    refuse(
      `${subject} has the shape [${given.join(", ")}], but the step needs ${needed}, with one row for each sample.`,
    );
  }
  return dims;
}

function cast(given: { data: Numbers; type?: string }, type: TypeName, subject: string): Values {
  const [Values, { data }] = [arrayOf(type, subject), given];
  if (data instanceof Values && (given.type ?? type) === type && type !== "bool") return data as Values;
  const values = new Values(data.length);
  if (holdsBits(given) || holdsBits({ type, data: values }))
    refuse(`${subject} needs Float16Array, which this JavaScript lacks.`);
  const isWide = values instanceof BigInt64Array || values instanceof BigUint64Array;
  for (let i = 0; i < data.length; ++i) {
    const item = data[i];
    if (!["number", "bigint", "boolean"].includes(typeof item))
      refuse(
        `${subject} holds ${JSON.stringify(item)?.slice(0, 40)}, and not only numbers. Give it as { data, dims }.`,
      );
    const number = Number(item);
    values[i] = isWide ? BigInt(Number.isInteger(number) ? item : 0) : type === "bool" ? Number(number === 1) : number;
    if (!type.startsWith("float") && Number(values[i]) !== number) {
      refuse(`${subject} holds ${number}, but the step needs ${type} values. Give class numbers or ids.`);
    }
  }
  return values;
}

function refuseUnusedWeights(data: Data, inputs: readonly Wanted[]): void {
  for (const [name, given] of Object.entries(data)) {
    if (!/(sample|class)_weight/i.test(name) || inputs.some((input) => input.name === name)) continue;
    if (Array.from("dims" in given ? given.data : given).every((weight) => Number(weight) === 1)) continue;
    refuse(`the step's loss does not read the array '${name}'. Leave it out to train without weights.`);
  }
}

export function columnsOf(data: Data, inputs: readonly Wanted[]): Columns {
  refuseUnusedWeights(data, inputs);
  const columns = inputs.map((input) => {
    const names = [...new Set([input.name, input.alias ?? input.name])];
    const name = names.find((each) => Object.hasOwn(data, each));
    if (!name) refuse(`there is no array '${names.join("' or '")}'. The data has: ${Object.keys(data).join(", ")}.`);
    const [entry, subject] = [data[name], `the array '${name}'`];
    if (typeof entry !== "object" || entry === null) refuse(`${subject} is no array. Give it as { data, dims }.`);
    const given = "dims" in entry ? entry : { data: entry, dims: [entry.length] };
    if (countOf(given.dims) !== given.data.length)
      refuse(`${subject} has ${given.data.length} values, and the dims [${given.dims.join(", ")}].`);
    const values = cast(given, input.type, subject);
    return [input.name, { type: input.type, dims: fittedDims(given.dims, input, subject), data: values }] as const;
  });
  return Object.fromEntries(columns);
}

/** A scalar has none, and every batch gets it whole. */
export function rowCount(columns: Columns): number {
  const [first, ...others] = Object.entries(columns).filter(([, { dims }]) => dims.length > 0);
  const rows = first ? first[1].dims[0] : 1;
  if (rows === 0) refuse(`the array '${first[0]}' has no rows. Give at least one sample.`);
  for (const [name, { dims }] of others.filter(([, { dims }]) => dims[0] !== rows)) {
    refuse(
      `the array '${name}' has ${dims[0]} rows, but '${first[0]}' has ${rows}. Give each sample a row in every array.`,
    );
  }
  return rows;
}

export const fixedBatchSize = (inputs: readonly Wanted[]): number | undefined =>
  inputs.map(({ shape }) => shape?.[0] ?? -1).find((size) => size >= 0);

export function requireBatchSize(inputs: readonly Wanted[], rows: number, batchSize: number): void {
  if (!Number.isInteger(batchSize) || batchSize < 1)
    refuse(`batchSize is ${batchSize}. Give a whole number from 1 on.`);
  const fixed = fixedBatchSize(inputs);
  if (fixed !== undefined && (fixed !== batchSize || rows % fixed !== 0)) {
    refuse(`the step takes batches of exactly ${fixed}. Use that batch size, and a multiple of it in rows.`);
  }
}

export function rowsOf(columns: Columns, rows: ArrayLike<number>): Columns {
  const gather = ({ type, dims, data }: Plain): Plain => {
    if (dims.length === 0) return { type, dims, data };
    const width = countOf(dims.slice(1));
    const [from, to] = [data as Float32Array, new (data.constructor as Float32ArrayConstructor)(rows.length * width)];
    for (let i = 0; i < rows.length; ++i) to.set(from.subarray(rows[i] * width, (rows[i] + 1) * width), i * width);
    return { type, dims: [rows.length, ...dims.slice(1)], data: to };
  };
  return Object.fromEntries(Object.entries(columns).map(([name, column]) => [name, gather(column)]));
}
