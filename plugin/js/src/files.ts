import { messageOf, refuse } from "./error.js";

/** Gives the bytes at a path or a URL. */
export type Read = (location: string) => Promise<Uint8Array>;

interface Node {
  getBuiltinModule(name: "fs/promises"): { readFile(path: string | URL): Promise<Uint8Array> };
}

async function fetchOrReadFile(location: string): Promise<Uint8Array> {
  // No import, which a bundler for the browser would try to follow.
  const node = (globalThis as { process?: Partial<Node> }).process;
  if (node?.getBuiltinModule && !/^(https?|blob|data):/.test(location)) {
    return node.getBuiltinModule("fs/promises").readFile(location.startsWith("file:") ? new URL(location) : location);
  }
  const response = await fetch(location, { cache: "no-cache" });
  if (!response.ok) throw new Error(`${response.status} ${response.statusText}`);
  return new Uint8Array(await response.arrayBuffer());
}

export async function readBytes(location: string, read: Read = fetchOrReadFile, remedy = ""): Promise<Uint8Array> {
  try {
    return await read(location);
  } catch (error) {
    return refuse(`cannot read ${location}: ${messageOf(error)}. ${remedy}`.trim(), error);
  }
}

/** The location with another last part, which is made from its own. A URL keeps its query. */
export function beside(location: string, rename: (name: string) => string): string {
  const end = /^\w{2,}:\/\//.test(location) ? location.search(/[?#]|$/) : location.length;
  return location.slice(0, end).replace(/[^/\\]*$/, rename) + location.slice(end);
}
