/** Maps numbers to positions, and chooses the ticks of an axis. */
import { formatNumber } from "../../format";

export interface Scale {
  low: number;
  high: number;
  isLog: boolean;
  /** From 0 to 1. */
  position(number: number): number;
}

export interface Tick {
  /** From 0 to 1. */
  at: number;
  label: string;
}

/** For a plot that has no number to show. */
export const UNIT: Scale = { low: 1, high: 1, isLog: true, position: () => 0.5 };

/** Logarithmic where the numbers are positive and span more than a factor of 50. */
export function fittingScale(numbers: (number | null)[]): Scale | undefined {
  const linear = scaleOf(numbers, false);
  return linear && linear.low > 0 && linear.high > 50 * linear.low ? scaleOf(numbers) : linear;
}

export function scaleOf(numbers: (number | null | undefined)[], isLog = true): Scale | undefined {
  const usable = numbers.filter(
    (n): n is number => Number.isFinite(n) && (!isLog || Number(n) > 0),
  );
  if (!usable.length) return undefined;
  const low = usable.reduce((a, b) => Math.min(a, b));
  const high = usable.reduce((a, b) => Math.max(a, b));
  const warp = isLog ? Math.log : Number;
  const position = (number: number) => {
    if (number < low) return 0;
    return low === high ? 0.5 : Math.min((warp(number) - warp(low)) / (warp(high) - warp(low)), 1);
  };
  return { low, high, isLog, position };
}

/** The scale, widened to round ends: powers of ten, or multiples of a round step. */
export function rounded(scale: Scale): Scale {
  const { low, high, isLog } = scale;
  if (isLog) {
    const [first, last] = [Math.ceil(Math.log10(low)) - 1, Math.ceil(Math.log10(high))];
    return scaleOf([10 ** first, 10 ** last]) ?? scale;
  }
  if (low === high) return scaleOf([0, 2 * low || 1], false) ?? scale;
  const step = roundStep((high - low) / 3);
  return scaleOf([Math.floor(low / step) * step, Math.ceil(high / step) * step], false) ?? scale;
}

/** At most `most` ticks, at round numbers. */
export function ticksOf(scale: Scale, most = 5): Tick[] {
  const { isLog } = scale;
  const warp = isLog ? Math.log10 : Number;
  const [low, high] = [warp(scale.low), warp(scale.high)];
  const least = (high - low || 1) / (most - 1);
  const step = isLog ? Math.ceil(least - 1e-9) : roundStep(least);
  const first = Math.ceil(low / step - 1e-9);
  return Array.from({ length: most }, (_, at) => (first + at) * step)
    .filter((number) => number <= high + 1e-9 * step)
    .map((number) => (isLog ? 10 ** number : number))
    .map((number) => ({ at: scale.position(number), label: formatNumber(number, 3) }));
}

/** Ticks at the middle of evenly spaced entries, from the first on. */
export function entryTicks(labels: string[], most: number): Tick[] {
  const stride = Math.max(
    Math.floor((labels.length - 1) / (most - 1)),
    Math.ceil(labels.length / most),
  );
  return labels.flatMap((label, entry) =>
    entry % stride ? [] : { at: (entry + 0.5) / labels.length, label },
  );
}

function roundStep(least: number): number {
  const power = 10 ** Math.floor(Math.log10(least));
  return ([1, 2, 5].find((factor) => factor * power >= least) ?? 10) * power;
}
