/** The line to a live kernel. Without one, the explorer works from its embedded document. */
import type { ExplorerModule, Mounted } from "../contract";
import type { Answer, Question } from "../document/schema";
import type { Channel } from "./channel";

export const MIME = "application/vnd.tracelab+json";

/** What a notebook saves of an output. It may be a stranger's. */
export interface Snapshot {
  key?: unknown;
  /** Of two snapshots with one key, the newer has the higher. */
  revision?: unknown;
  payload?: unknown;
}

/** One state of an output, by MIME type. */
export type Forms = {
  [MIME]: { key: string; revision: number; payload: string };
  "text/html": string;
  "text/plain": string;
};

export interface Connection extends Channel {
  forms(): Forms;
  close(): void;
}

export interface WidgetModel {
  get(name: string): unknown;
  on(event: string, listener: (...args: never[]) => void): void;
  off(event: string, listener: (...args: never[]) => void): void;
  send(message: Question): void;
  widget_manager: { get_model(id: string): Promise<WidgetModel> };
}

interface Registry {
  connections: Map<string, Connection>;
  listeners: Set<() => void>;
  explorers: Map<string, () => Promise<ExplorerModule>>;
}

// The widget's loader and the JupyterLab extension are separate bundles, and meet here.
const scope = globalThis as { tracelabRegistry3?: Registry };
export const registry = (scope.tracelabRegistry3 ??= {
  connections: new Map(),
  listeners: new Set(),
  explorers: new Map(),
}) as Registry;

const announce = () => registry.listeners.forEach((listener) => listener());

/** Makes an output's line known, under its key, for as long as its kernel holds it. */
export function connect(model: WidgetModel): Connection {
  const forms = () => model.get("forms") as Forms;
  const { key } = forms()[MIME];
  const waiting = new Map<string, (answer: Partial<Answer>, buffers: DataView[]) => void>();
  // Another browser tab on the same kernel gets the same replies.
  const prefix = Math.random().toString(36).slice(2);
  let sent = 0;
  const connection: Connection = {
    source: "kernel",
    forms,
    send: (request, step) =>
      new Promise((resolve, reject) => {
        const id = `${prefix}-${sent++}`;
        waiting.set(id, ({ reply, error }, buffers) => {
          waiting.delete(id);
          if (error) reject(new Error(error));
          else resolve({ json: reply, buffers });
        });
        model.send({ id, request, step: step ?? null });
      }),
    close() {
      waiting.forEach((settle) => settle({ error: "The kernel no longer holds this trace." }, []));
      if (registry.connections.get(key) === connection) registry.connections.delete(key);
      announce();
    },
  };
  model.on("msg:custom", (answer: Answer, buffers: DataView[]) =>
    waiting.get(answer.id)?.(answer, buffers),
  );
  model.on("change:forms", announce);
  model.on("comm:close comm_live_update", connection.close);
  registry.connections.set(key, connection);
  announce();
  return connection;
}

/**
 * The live widget's forms, if they are newer than the snapshot. The two get their updates in
 * separate messages, and either may be late or lost.
 */
export function newerForms(snapshot: Snapshot): Forms | undefined {
  const forms = registry.connections.get(String(snapshot.key))?.forms();
  return forms && forms[MIME].revision > Number(snapshot.revision ?? 0) ? forms : undefined;
}

/** Keeps an explorer at the newest state of a snapshot's output. Returns what stops that. */
export function follow(snapshot: Snapshot, explorer: Mounted): () => void {
  let newest = snapshot;
  const update = () => {
    newest = newerForms(newest)?.[MIME] ?? newest;
    const channel = registry.connections.get(String(newest.key));
    explorer.update({ channel, payload: String(newest.payload) });
  };
  registry.listeners.add(update);
  update();
  return () => registry.listeners.delete(update);
}
