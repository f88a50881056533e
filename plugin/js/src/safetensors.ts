import { refuse } from "./error.js";
import { type Read, readBytes } from "./files.js";
import { arrayOf, bytesOf, countOf, type Plain, type TypeName, TYPES } from "./tensors.js";

interface Entry {
  dtype: string;
  shape: number[];
  data_offsets: [number, number];
}

export interface Safetensors {
  tensors: Record<string, Plain>;
  metadata: Record<string, string>;
}

const DAMAGED = "the bytes are not a whole safetensors file. Copy or save it again.";

function headerOf(bytes: Uint8Array): [Record<string, unknown>, number] {
  try {
    const start = 8 + Number(new DataView(bytes.buffer, bytes.byteOffset, bytes.length).getBigUint64(0, true));
    return [{ ...(JSON.parse(new TextDecoder().decode(bytes.subarray(8, start))) as object) }, start];
  } catch (error) {
    return refuse(DAMAGED, error);
  }
}

export function readSafetensors(file: Uint8Array | ArrayBuffer): Safetensors {
  const bytes = file instanceof Uint8Array ? file : new Uint8Array(file);
  const [{ __metadata__: metadata = {}, ...entries }, start] = headerOf(bytes);
  const tensors = Object.entries(entries as Record<string, Entry>).map(([name, { dtype, shape, data_offsets }]) => {
    const type = Object.entries(TYPES).find(([, [stored]]) => stored === dtype)?.[0] ?? dtype;
    const Values = arrayOf(type, `'${name}'`);
    // A copy, which is aligned.
    const own = new Uint8Array(bytes.subarray(start + data_offsets[0], start + data_offsets[1]));
    if (own.length !== countOf(shape) * Values.BYTES_PER_ELEMENT) refuse(DAMAGED);
    return [name, { type: type as TypeName, dims: shape, data: new Values(own.buffer) }] as const;
  });
  return { tensors: Object.fromEntries(tensors), metadata: { ...(metadata as Record<string, string>) } };
}

export function writeSafetensors(tensors: Record<string, Plain>, metadata: Record<string, string> = {}): Uint8Array {
  let size = 0;
  const entries = Object.entries(tensors).map(([name, { type, dims, data }]) => {
    return [name, { dtype: TYPES[type][0], shape: dims, data_offsets: [size, (size += data.byteLength)] }] as const;
  });
  const header = new TextEncoder().encode(JSON.stringify({ __metadata__: metadata, ...Object.fromEntries(entries) }));
  const start = 8 + Math.ceil(header.length / 8) * 8;
  const bytes = new Uint8Array(start + size).fill(0x20, 8, start);
  new DataView(bytes.buffer).setBigUint64(0, BigInt(start - 8), true);
  bytes.set(header, 8);
  for (const [name, { data_offsets }] of entries) bytes.set(bytesOf(tensors[name].data), start + data_offsets[0]);
  return bytes;
}

/** The arrays of a safetensors file, from a path or a URL. */
export async function loadTensors(location: string | URL, read?: Read): Promise<Record<string, Plain>> {
  return readSafetensors(await readBytes(String(location), read)).tensors;
}
