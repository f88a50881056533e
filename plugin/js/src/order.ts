// Which rows make each batch. It is the order of `onnx-resume train`, so that either resumes where the other has stopped.
import { xxhash3 } from "hash-wasm";

import type { Columns } from "./batches.js";
import { bytesOf } from "./tensors.js";

/** The place in the data, as a run file holds it. */
export interface Position {
  data: string;
  batch_size: number;
  shuffle: boolean;
  seed: number;
  step: number;
  batch: number;
}

export async function checksumOf(columns: Columns): Promise<string> {
  const parts = await Promise.all(Object.values(columns).map(({ data }) => xxhash3(bytesOf(data))));
  return xxhash3(bytesOf(BigUint64Array.from(parts, (part) => BigInt(`0x${part}`))));
}

/** As std::seed_seq of C++ generates 624 words. */
function seedWords(seeds: number[]): Uint32Array {
  const [n, p, q] = [624, 306, 317];
  const words = new Uint32Array(n).fill(0x8b8b8b8b);
  const spread = (x: number, factor: number): number => Math.imul(x ^ (x >>> 27), factor);
  for (let k = 0; k < n; ++k) {
    const first = spread(words[k] ^ words[(k + p) % n] ^ words[(k + n - 1) % n], 1664525);
    words[k] = first + (k === 0 ? seeds.length : k + (seeds[k - 1] ?? 0));
    words[(k + p) % n] += first;
    words[(k + q) % n] += words[k];
  }
  for (let k = 0; k < n; ++k) {
    const first = spread(words[k] + words[(k + p) % n] + words[(k + n - 1) % n], 1566083941);
    words[k] = first - k;
    words[(k + p) % n] ^= first;
    words[(k + q) % n] ^= words[k];
  }
  return words;
}

/** As std::mt19937_64. */
function* randomNumbers(seeds: number[]): Generator<bigint, never> {
  const state = new BigUint64Array(seedWords(seeds).buffer);
  for (let i = 0; ; i = (i + 1) % 312) {
    const joined = (state[i] & ~0x7fffffffn) | (state[(i + 1) % 312] & 0x7fffffffn);
    let y = (state[i] = state[(i + 156) % 312] ^ (joined >> 1n) ^ (joined & 1n ? 0xb5026f5aa96619e9n : 0n));
    y ^= (y >> 29n) & 0x5555555555555555n;
    y ^= (y << 17n) & 0x71d67fffeda60000n;
    y ^= (y << 37n) & 0xfff7eee000000000n;
    yield y ^ (y >> 43n);
  }
}

/** All rows, in the order of the epoch that the position is in. */
export function epochOrder(rows: number, { shuffle, seed, step, batch }: Position): Uint32Array {
  const order = new Uint32Array(rows).map((_, row) => row);
  const random = randomNumbers([seed, step - batch].flatMap((each) => [each % 2 ** 32, Math.floor(each / 2 ** 32)]));
  for (let i = rows; shuffle && i > 1; --i) {
    const other = Number(random.next().value % BigInt(i));
    [order[i - 1], order[other]] = [order[other], order[i - 1]];
  }
  return order;
}

/** With the same data and settings the epoch continues. Otherwise a new one starts. */
export function goingOn(saved: Position | undefined, start: Position): Position {
  const keys = ["data", "batch_size", "shuffle", "step", ...(start.shuffle ? (["seed"] as const) : [])] as const;
  return saved && keys.every((key) => saved[key] === start[key]) ? { ...start, batch: saved.batch } : start;
}
