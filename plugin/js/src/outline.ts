// What a lowered model says of itself. ONNX Runtime's sessions do not show it.
import type { Wanted } from "./batches.js";
import { refuse } from "./error.js";

export interface Outline {
  metadata: Record<string, string>;
  batch: Wanted[];
  outputs: string[];
  externalFiles: string[];
}

// Field numbers of onnx.proto.
const [GRAPH, METADATA, INITIALIZER, OUTPUT, EXTERNAL_DATA, KEY, VALUE] = [7, 14, 5, 12, 13, 1, 2];

/** Those of a protobuf message with that number, which must be messages or text. */
function fields(message: Uint8Array, number: number): Uint8Array[] {
  let at = 0;
  const varint = (): number => {
    for (let value = 0, factor = 1; ; factor *= 128) {
      value += (message[at] & 127) * factor;
      if (!(message[at++] >= 128)) return value;
    }
  };
  const found = [];
  while (at < message.length) {
    const tag = varint();
    const size = (tag & 7) === 0 ? varint() * 0 : (tag & 7) === 2 ? varint() : (tag & 7) === 1 ? 8 : 4;
    if (tag === number * 8 + 2) found.push(message.subarray(at, at + size));
    at += size;
  }
  return found;
}

const textIn = (message: Uint8Array, number: number): string => new TextDecoder().decode(fields(message, number)[0]);
const entriesIn = (message: Uint8Array, number: number): Record<string, string> =>
  Object.fromEntries(fields(message, number).map((entry) => [textIn(entry, KEY), textIn(entry, VALUE)]));

export function outlineOf(model: Uint8Array, location: string): Outline {
  const [metadata, [graph]] = [entriesIn(model, METADATA), fields(model, GRAPH)];
  const batch = metadata["onnx_resume.batch"];
  if (!graph || !batch) refuse(`${location} is not a whole lowered step. Write one with \`onnx-resume lower\`.`);
  const locations = fields(graph, INITIALIZER).flatMap((tensor) => entriesIn(tensor, EXTERNAL_DATA).location ?? []);
  if (locations.some((name) => /[/\\]/.test(name)))
    refuse(`${location} names a data file in another folder. Lower it again.`);
  const outputs = fields(graph, OUTPUT).map((output) => textIn(output, 1));
  return { metadata, batch: JSON.parse(batch) as Wanted[], outputs, externalFiles: [...new Set(locations)] };
}
