/** The figures that colour the graph and fill the table of modules. */
import {
  formatBytes,
  formatCount,
  formatFlops,
  formatNumber,
  formatSeconds,
  numel,
} from "../format";
import { lookup, type Doc, type Node, type Value } from "../schema";
import { callOf } from "./tree";

export interface Metric {
  label: string;
  of(doc: Doc, node: Node): number | undefined;
  format(number: number): string;
}

export function normOf(values: (Value | undefined)[]): number | undefined {
  const stats = values.flatMap((value) => value?.stats ?? []);
  if (stats.some(({ nan, inf }) => nan + inf)) return NaN;
  return stats.length ? Math.hypot(...stats.map(({ norm }) => norm)) : undefined;
}

export function gradientsOf(doc: Doc, node: Node): (Value | undefined)[] {
  const ids =
    callOf(doc, node)?.grad_outputs ?? node.outputs.map((id) => lookup(doc.values, id)?.grad);
  return ids.map((id) => lookup(doc.values, id));
}

const short = (number: number) => formatNumber(number, 3);

export const METRICS = {
  gradient: {
    label: "gradient norm",
    of: (doc, node) => normOf(gradientsOf(doc, node)),
    format: short,
  },
  activation: {
    label: "activation RMS",
    of(doc, node) {
      const value = lookup(doc.values, node.outputs[0]);
      const norm = normOf([value]);
      return value && norm !== undefined && numel(value)
        ? norm / Math.sqrt(numel(value))
        : undefined;
    },
    format: short,
  },
  time: { label: "time", of: (_, node) => node.cost?.seconds || undefined, format: formatSeconds },
  memory: { label: "memory", of: (_, node) => node.cost?.bytes || undefined, format: formatBytes },
  parameters: {
    label: "parameters",
    of: (_, node) => node.cost?.parameters || undefined,
    format: formatCount,
  },
  flops: { label: "FLOPs", of: (_, node) => node.cost?.flops || undefined, format: formatFlops },
  error: { label: "relative error", of: (_, node) => node.error ?? undefined, format: short },
} satisfies Record<string, Metric>;

export type MetricName = keyof typeof METRICS;

export function metricsFor(doc: Doc): MetricName[] {
  return (Object.keys(METRICS) as MetricName[]).filter((name) => name !== "error" || doc.diff);
}

export interface Scale {
  low: number;
  high: number;
  /** From 0 to 1. */
  position(number: number): number;
}

export function scaleOf(numbers: (number | null | undefined)[], isLog = true): Scale | undefined {
  const usable = numbers.filter(
    (n): n is number => Number.isFinite(n) && (!isLog || Number(n) > 0),
  );
  if (!usable.length) return undefined;
  const [low, high] = [
    usable.reduce((a, b) => Math.min(a, b)),
    usable.reduce((a, b) => Math.max(a, b)),
  ];
  const warp = isLog ? Math.log : Number;
  const position = (number: number) => {
    if (number < low) return 0;
    return low === high ? 0.5 : Math.min((warp(number) - warp(low)) / (warp(high) - warp(low)), 1);
  };
  return { low, high, position };
}
