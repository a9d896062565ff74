/** From nodes to source ranges, and back. Columns count characters, as in Python. */
import { formatShape } from "../format";
import type { Annotation } from "../host";
import { lookup, type Doc, type File, type Node } from "../schema";
import { callOf, opOf, type Target } from "./tree";

export interface Range {
  file: File;
  line: number;
  col: number;
  endLine: number;
  endCol: number;
  function: string;
}

export interface Place {
  label: string;
  range: Range;
}

export function rangeOf(doc: Doc, site: number | null | undefined): Range | undefined {
  const row = lookup(doc.sites, site);
  const file = row && doc.files[row[0]];
  return (
    file && { file, line: row[1], col: row[2], endLine: row[3], endCol: row[4], function: row[5] }
  );
}

/** JavaScript and CodeMirror count UTF-16 units. */
export const toUnits = (line: string, col: number) => [...line].slice(0, col).join("").length;
export const toCharacters = (line: string, units: number) => [...line.slice(0, units)].length;

export function textOf({ file, line, col, endLine, endCol }: Range): string {
  const first = [...(file.lines[line] ?? "")];
  return first.slice(col, endLine === line ? endCol : undefined).join("");
}

/** Innermost first. */
export function framesOf(doc: Doc, stack: number | null | undefined): Range[] {
  const frames: Range[] = [];
  for (let row = lookup(doc.stacks, stack); row; row = lookup(doc.stacks, row[1])) {
    const range = rangeOf(doc, row[0]);
    if (range) frames.push(range);
  }
  return frames;
}

/** The places to show for a node. The first is the one that says most about it. */
export function placesOf(doc: Doc, node: Node): Place[] {
  const [op, own] = [opOf(doc, node), callOf(doc, node)];
  const call = own ?? lookup(doc.calls, op?.call);
  const stack = (op ?? own)?.stack;
  const frames = framesOf(doc, stack).map((range) => ({
    label: range.function,
    range,
  }));
  const definition = rangeOf(doc, lookup(doc.modules, call?.module)?.definition);
  // A child of nn.Sequential shares its parent's frame: it has no call of its own.
  const isCalledByTorch =
    call && stack === call.stack && lookup(doc.calls, call.parent)?.stack === stack;
  const defined =
    definition && (own || isCalledByTorch) ? [{ label: "constructed", range: definition }] : [];
  return isCalledByTorch ? [...defined, ...frames] : [...frames, ...defined];
}

/** The op or call with the smallest expression around a position. */
export function targetAt(
  doc: Doc,
  file: File,
  line: number,
  col: number,
  near = 0,
): Target | undefined {
  let best: { target: Target; rank: number[] } | undefined;
  const consider = (range: Range | undefined, target: Target, frame: number, start: number) => {
    if (range?.file.name !== file.name) return;
    if (line < range.line || (line === range.line && col < range.col)) return;
    if (line > range.endLine || (line === range.endLine && col > range.endCol)) return;
    const rank = [
      range.endLine - range.line,
      range.endCol - range.col,
      frame,
      Math.abs(start - near),
    ];
    const decisive = best ? rank.findIndex((part, at) => part !== best?.rank[at]) : 0;
    if (!best || (rank[decisive] ?? 0) < (best.rank[decisive] ?? 0)) best = { target, rank };
  };
  for (const [key, call] of Object.entries(doc.calls)) {
    const target = { call: Number(key) };
    consider(rangeOf(doc, doc.modules[call.module]?.definition), target, 0, call.ops[0]);
    if (lookup(doc.calls, call.parent)?.stack === call.stack) continue;
    framesOf(doc, call.stack).forEach((range, frame) =>
      consider(range, target, frame, call.ops[0]),
    );
  }
  for (const [key, op] of Object.entries(doc.ops)) {
    if (lookup(doc.calls, op.call)?.stack === op.stack) continue;
    framesOf(doc, op.stack).forEach((range, frame) =>
      consider(range, { op: Number(key) }, frame, Number(key)),
    );
  }
  return best?.target;
}

/** The shape of the last result on each line of a cell, and the findings there. */
export function annotationsOf(doc: Doc): Annotation[] {
  const results = [
    ...Object.entries(doc.ops).map(([key, op]) => ({
      end: Number(key) + 1,
      order: -Infinity,
      record: op,
    })),
    ...Object.entries(doc.calls).map(([key, call]) => ({
      end: call.ops[1],
      order: -Number(key),
      record: call,
    })),
  ].sort((a, b) => a.end - b.end || a.order - b.order);
  const shapes = new Map<string, Annotation>();
  for (const { record } of results) {
    const value = lookup(doc.values, record.outputs[0]);
    for (const range of value ? framesOf(doc, record.stack) : []) {
      if (!range.file.is_cell || !value) continue;
      shapes.set(`${range.file.name}:${range.endLine}`, {
        range,
        kind: "shape",
        text: formatShape(value),
      });
    }
  }
  const findings = doc.findings.flatMap(({ severity, site, op, message, fix }): Annotation[] => {
    const ranges = [rangeOf(doc, site), ...framesOf(doc, lookup(doc.ops, op)?.stack)];
    const range = ranges.find((each) => each?.file.is_cell);
    return range && severity !== "note"
      ? [{ range, kind: severity, text: `${message} ${fix}` }]
      : [];
  });
  return [...shapes.values(), ...findings];
}
