/** The colour scale of the tensor viewer. */

const OUTLIER = 5; // Times the magnitude that nine in ten elements stay below.
const MASKED = -1e4; // Attention masks add this, or something lower still.

/**
 * Blue through white to red, and violet or pink beyond the limit. Black text reads on all.
 * What a mask hides is grey, since nothing is wrong with it.
 */
export function channelsOf(number: number, limit: number, isMasked = false): number[] {
  if (Number.isNaN(number)) return [0, 0, 0];
  if (!Number.isFinite(number)) return isMasked ? [205, 205, 205] : [0, 200, 90];
  if (Math.abs(number) > limit) return number < 0 ? [112, 112, 232] : [226, 62, 132];
  const strength = limit ? Math.abs(number) / limit : 0;
  const end = number < 0 ? [62, 134, 224] : [232, 82, 62];
  return end.map((channel) => Math.round(250 + (channel - 250) * strength));
}

export const diverging = (number: number, limit: number, isMasked = false) =>
  `rgb(${channelsOf(number, limit, isMasked).join()})`;

export function fullLimit(data: Float64Array): number {
  return data.reduce((most, n) => (Number.isFinite(n) ? Math.max(most, Math.abs(n)) : most), 0);
}

/** The largest magnitude that is neither an outlier nor the value of a mask. */
export function robustLimit(data: Float64Array): number {
  const nonZero = data.filter((number) => Number.isFinite(number) && number !== 0);
  const unmasked = nonZero.filter((number) => number > MASKED);
  const hasMask = unmasked.length > 0 && fullLimit(unmasked) < -MASKED / 10;
  const sizes = (hasMask ? unmasked : nonZero).map(Math.abs).sort();
  const usual = sizes[Math.floor(0.9 * (sizes.length - 1))] ?? 0;
  return sizes.findLast((size) => size <= OUTLIER * usual) ?? 0;
}
