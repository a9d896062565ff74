/** Reads the elements of one dense tensor in the safetensors format. */
import * as v from "valibot";
import { check } from "../document/check";
import type { FindRequest } from "../document/schema";

const count = v.pipe(v.number(), v.integer(), v.minValue(0));
const Header = v.object({
  tensor: v.optional(
    v.object({ dtype: v.string(), shape: v.array(count), data_offsets: v.tuple([count, count]) }),
  ),
});

/** A small float from its bits. With `hasInfinity` false, only all ones mean NaN. */
function smallFloat(bits: number, exponentBits: number, fractionBits: number, hasInfinity = true) {
  const [top, unit] = [2 ** exponentBits - 1, 2 ** fractionBits];
  const sign = bits >> (exponentBits + fractionBits) ? -1 : 1;
  const [exponent, fraction] = [(bits >> fractionBits) & top, bits & (unit - 1)];
  if (exponent === top && hasInfinity) return fraction ? NaN : sign * Infinity;
  if (exponent === top && fraction === unit - 1) return NaN;
  const power = 2 ** (Math.max(exponent, 1) - (top >> 1));
  return sign * power * (Number(exponent > 0) + fraction / unit);
}

const READERS: Record<string, (data: DataView, at: number) => number> = {
  F64: (data, at) => data.getFloat64(8 * at, true),
  F32: (data, at) => data.getFloat32(4 * at, true),
  F16: (data, at) => smallFloat(data.getUint16(2 * at, true), 5, 10),
  BF16: (data, at) => smallFloat(data.getUint16(2 * at, true), 8, 7),
  F8_E5M2: (data, at) => smallFloat(data.getUint8(at), 5, 2),
  F8_E4M3: (data, at) => smallFloat(data.getUint8(at), 4, 3, false),
  I64: (data, at) => Number(data.getBigInt64(8 * at, true)),
  U64: (data, at) => Number(data.getBigUint64(8 * at, true)),
  I32: (data, at) => data.getInt32(4 * at, true),
  U32: (data, at) => data.getUint32(4 * at, true),
  I16: (data, at) => data.getInt16(2 * at, true),
  U16: (data, at) => data.getUint16(2 * at, true),
  I8: (data, at) => data.getInt8(at),
  U8: (data, at) => data.getUint8(at),
  BOOL: (data, at) => data.getUint8(at),
};

const MERITS: Record<FindRequest["wanted"], (number: number) => number> = {
  largest: (number) => (Number.isFinite(number) ? number : -Infinity),
  smallest: (number) => (Number.isFinite(number) ? -number : -Infinity),
  "non-finite": (number) => (Number.isFinite(number) ? -Infinity : Number(Number.isNaN(number))),
};

export class StoredTensor {
  private readonly shape: number[];
  private readonly element: (at: number) => number;
  private readonly magnitude = (at: number) => Math.hypot(this.element(at), this.element(at + 1));

  constructor(member: ArrayBuffer) {
    const length = Number(new DataView(member).getBigUint64(0, true));
    const json: unknown = JSON.parse(new TextDecoder().decode(member.slice(8, 8 + length)));
    const { tensor } = check(Header, json);
    const read = tensor && Object.hasOwn(READERS, tensor.dtype) && READERS[tensor.dtype];
    if (!tensor || !read)
      throw new Error("The file viewer cannot show this kind of tensor. Load the file in Python.");
    const data = new DataView(member, 8 + length + tensor.data_offsets[0]);
    this.shape = tensor.shape;
    this.element = (at) => read(data, at);
  }

  /** A box of elements with `axes` first. A complex tensor has one more dimension, of size 2. */
  window(starts: number[], counts: number[], axes: number[]) {
    const isComplex = this.shape.length > starts.length;
    const strides = this.shape.map((_, dim) => product(this.shape.slice(dim + 1)));
    const order = [...axes, ...[...starts.keys()].filter((dim) => !axes.includes(dim))];
    const shape = order.map((dim) => counts[dim] ?? 1);
    let offsets = [0];
    for (const dim of order) {
      const [start = 0, count = 1, stride = 0] = [starts[dim], counts[dim], strides[dim]];
      const steps = Array.from({ length: count }, (_, at) => (start + at) * stride);
      offsets = offsets.flatMap((offset) => steps.map((step) => offset + step));
    }
    return { shape, data: Float64Array.from(offsets, isComplex ? this.magnitude : this.element) };
  }

  /** The index of the first element that is most like what is wanted, if any is like it at all. */
  find({ wanted, is_complex }: FindRequest): number[] | null {
    const [read, step] = is_complex ? [this.magnitude, 2] : [this.element, 1];
    let [best, found] = [-Infinity, -1];
    for (let at = 0, size = product(this.shape); at < size; at += step) {
      const merit = MERITS[wanted](read(at));
      if (merit > best) [best, found] = [merit, at];
    }
    const index = this.shape.map(
      (size, dim) => Math.floor(found / product(this.shape.slice(dim + 1))) % size,
    );
    return found < 0 ? null : index.slice(0, is_complex ? -1 : undefined);
  }
}

const product = (sizes: number[]) => sizes.reduce((a, b) => a * b, 1);
