// Tensors as onnxruntime-web has them: { type, dims, data }.
const TYPES = {
  F32: ["float32", Float32Array],
  F64: ["float64", Float64Array],
  F16: ["float16", globalThis.Float16Array ?? Uint16Array],
  I64: ["int64", BigInt64Array],
  I32: ["int32", Int32Array],
  I16: ["int16", Int16Array],
  I8: ["int8", Int8Array],
  U8: ["uint8", Uint8Array],
  BOOL: ["bool", Uint8Array],
};

export function readSafetensors(buffer) {
  const start = 8 + Number(new DataView(buffer).getBigUint64(0, true));
  const { __metadata__, ...header } = JSON.parse(new TextDecoder().decode(buffer.slice(8, start)));
  return Object.entries(header).map(([name, { dtype, shape, data_offsets: [begin, end] }]) => {
    if (!TYPES[dtype]) throw new Error(`${name} is of the type ${dtype}, which JavaScript lacks. Train in float32.`);
    const [type, Values] = TYPES[dtype];
    return [name, { type, dims: shape, data: new Values(buffer.slice(start + begin, start + end)) }];
  });
}

export function writeSafetensors(entries) {
  let offset = 0;
  const described = entries.map(([name, { type, dims, data }]) => {
    const dtype = Object.keys(TYPES).find((key) => TYPES[key][0] === type);
    return [name, { dtype, shape: dims, data_offsets: [offset, (offset += data.byteLength)] }];
  });
  const header = new TextEncoder().encode(JSON.stringify(Object.fromEntries(described)));
  return new Blob([BigUint64Array.of(BigInt(header.length)), header, ...entries.map(([, tensor]) => tensor.data)]);
}
