/** Finding one's way in the tree of nodes. */
import { lookup, type Doc, type Node } from "../schema";

export type Target = { op: number } | { call: number };

export const passId = (repeat: string, pass: number) => `${repeat}/${pass}`;

export function covers(node: Node, target: Target): boolean {
  const [[start, end], index] = "op" in target ? [node.ops, target.op] : [node.calls, target.call];
  return start <= index && index < end;
}

/** The ids from the root down to the target's node, or as far as the document goes. */
export function pathTo(doc: Doc, target: Target): { path: string[]; found: boolean } {
  const [kind, index] = "op" in target ? ["op", target.op] : ["call", target.call];
  const path: string[] = [];
  for (let id: string | undefined = "root"; id !== undefined && !path.includes(id);) {
    const node: Node | undefined = doc.nodes[id];
    if (!node) break;
    path.push(id);
    if (node.kind === kind && node.ref === index) return { path, found: true };
    if (node.times) {
      const [start, end] = kind === "op" ? node.ops : node.calls;
      id = passId(id, Math.floor(((index - start) * node.times) / (end - start)));
    } else {
      id = node.children?.find((child) => doc.nodes[child] && covers(doc.nodes[child], target));
    }
  }
  return { path, found: false };
}

/** The ids from the root down to any node. */
export function ancestry(doc: Doc, id: string): string[] {
  const parents = parentsOf(doc);
  const path = [id];
  for (let at = id; at !== "root" && path.length < 10_000; path.push(at)) {
    at = parents.get(at) ?? (at.includes("/") ? at.slice(0, at.lastIndexOf("/")) : "root");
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

export const callOf = (doc: Doc, node: Node) =>
  node.kind === "call" ? lookup(doc.calls, node.ref) : undefined;
export const opOf = (doc: Doc, node: Node) =>
  node.kind === "op" ? lookup(doc.ops, node.ref) : undefined;
export const moduleOf = (doc: Doc, node: Node) => lookup(doc.modules, callOf(doc, node)?.module);

/** A node's full name: a module's path, or its label. */
export function nameOf(doc: Doc, node: Node): string {
  return moduleOf(doc, node)?.path || (node.times ? `${node.label} ×${node.times}` : node.label);
}

/** The calls around an op or a call, outermost first. */
export function callsAround(doc: Doc, innermost: number | null | undefined): number[] {
  const calls: number[] = [];
  for (let at = innermost; at !== null && at !== undefined; at = doc.calls[at]?.parent)
    calls.unshift(at);
  return calls;
}
