/** Finding one's way in the tree of nodes. */
import { inSpan, lengthOf, lookup, type Doc, type Finding, type Node } from "../document/document";

/** One record of the run. */
export interface Target {
  kind: "op" | "call" | "event";
  index: number;
}

const SPANS = { op: "ops", call: "calls", event: "events" } as const;

export const iterationId = (repeat: string, number: number) => `${repeat}/${number}`;
export const repeatOf = (iteration: string) => iteration.slice(0, iteration.lastIndexOf("/"));
export const covers = (node: Node, { kind, index }: Target) => inSpan(node[SPANS[kind]], index);

/** What a finding blames: its op, or else its call, or else its event. */
export function targetOf({ op, call, event }: Finding): Target | undefined {
  if (op !== null) return { kind: "op", index: op };
  if (call !== null) return { kind: "call", index: call };
  return event === null ? undefined : { kind: "event", index: event };
}

/** The ids from the root down to the target's node, or as far as the document goes. */
export function pathTo(doc: Doc, target: Target): { path: string[]; found: boolean } {
  const path: string[] = [];
  for (let id: string | undefined = "root"; id !== undefined && !path.includes(id);) {
    const node: Node | undefined = doc.nodes[id];
    if (!node) break;
    path.push(id);
    if (node.kind === target.kind && node.ref === target.index) return { path, found: true };
    id = node.times
      ? iterationId(id, iterationAround(node, target))
      : node.children?.find((child) => doc.nodes[child] && covers(doc.nodes[child], target));
  }
  return { path, found: false };
}

function iterationAround(repeat: Node, { kind, index }: Target): number {
  if (repeat.starts) return repeat.starts[SPANS[kind]].findLastIndex((start) => start <= index);
  const span = repeat[SPANS[kind]];
  return Math.floor(((index - (span?.start ?? 0)) * repeat.times) / lengthOf(span));
}

/** The ids from the root down to any node. */
export function ancestry(doc: Doc, id: string): string[] {
  const parents = parentsOf(doc);
  const path = [id];
  for (let at = id; at !== "root" && path.length < 10_000; path.push(at)) {
    at = parents.get(at) ?? (at.includes("/") ? repeatOf(at) : "root");
  }
  return path.reverse();
}

const parentMaps = new WeakMap<Doc, Map<string, string>>();

function parentsOf(doc: Doc): Map<string, string> {
  let parents = parentMaps.get(doc);
  if (!parents) {
    parents = new Map();
    for (const [id, node] of Object.entries(doc.nodes)) {
      for (const child of node.children ?? []) parents.set(child, id);
    }
    parentMaps.set(doc, parents);
  }
  return parents;
}

export const opOf = (doc: Doc, node: Node) =>
  node.kind === "op" ? lookup(doc.ops, node.ref) : undefined;
export const callOf = (doc: Doc, node: Node) =>
  node.kind === "call" ? lookup(doc.calls, node.ref) : undefined;
export const eventOf = (doc: Doc, node: Node) =>
  node.kind === "event" ? lookup(doc.events, node.ref) : undefined;
export const moduleOf = (doc: Doc, node: Node) => lookup(doc.modules, callOf(doc, node)?.module);

export const isTerminal = ({ kind }: Node) => kind === "input" || kind === "output";

/** A module such as Linear, which is one op and calls no other module. */
export const isOneOpModule = (node: Node) =>
  node.kind === "call" && lengthOf(node.ops) === 1 && lengthOf(node.calls) === 1;

/** A node's full name: a module's path, or its label. */
export function nameOf(doc: Doc, node: Node): string {
  return moduleOf(doc, node)?.path || (node.times ? `${node.label} ×${node.times}` : node.label);
}
