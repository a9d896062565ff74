/** The explorer as a whole: lays out the views, and ties them to the notebook. */
import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { annotationsOf, targetAt } from "../graph/sources";
import type { Move } from "../graph/stepping";
import type { Options } from "../mount";
import type { Doc } from "../schema";
import { Comparison } from "./Comparison";
import { Depth } from "./Depth";
import { Findings } from "./Findings";
import { Graph } from "./Graph";
import { Inspector } from "./Inspector";
import { StoreContext, useNewStore } from "./state";
import { Table } from "./Table";
import { Tensor } from "./Tensor";
import { Timeline } from "./Timeline";
import { Toolbar } from "./Toolbar";

// As in pdb: step, next and return. With Shift they go back.
const MOVES: Record<string, Move> = { s: "into", n: "over", r: "out" };

export function Explorer({ source, kernel, host }: { source: Doc } & Omit<Options, "payload">) {
  const store = useNewStore(source, kernel, host);
  const { doc, pane, notice } = store.state;
  const element = useRef<HTMLDivElement>(null);
  const [isFullSize, setFullSize] = useState(false);

  useEffect(() => {
    const cells = Object.values(doc.files).filter((file) => file.is_cell);
    const select = (...position: Parameters<Parameters<NonNullable<typeof host>["watch"]>[1]>) => {
      const target = targetAt(store.state.doc, ...position, store.moment);
      if (target) void store.reveal(target);
    };
    return host?.watch(cells, select, () => store.set({}));
  }, [host, doc.files]);

  const annotations = useMemo(
    () => (host && kernel && !source.diff ? annotationsOf(source) : []),
    [source, kernel],
  );
  useEffect(() => {
    host?.annotate(annotations);
    return () => host?.annotate([]);
  }, [annotations]);

  // A popover lies above the whole page, whatever contains or clips the notebook's cell.
  useEffect(() => {
    if (isFullSize) element.current?.showPopover();
  }, [isFullSize]);

  function onKeyDown(event: KeyboardEvent) {
    const isTyping = (event.target as Element).matches(
      "input:not([type=range], [type=checkbox]), select",
    );
    if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
    const move = MOVES[event.key.toLowerCase()];
    if (move) void store.move(move, event.shiftKey ? -1 : 1);
    else if (event.key === "/")
      element.current?.querySelector<HTMLElement>("[type=search]")?.focus();
    else if (event.key === "Escape" && pane !== "graph") store.set({ pane: "graph" });
    else if (event.key === "Escape" && isFullSize) setFullSize(false);
    else return;
    event.preventDefault();
  }

  return (
    <StoreContext.Provider value={{ store }}>
      <div
        ref={element}
        class="tl-explorer"
        popover={isFullSize ? "manual" : undefined}
        tabIndex={-1}
        onKeyDown={onKeyDown}
      >
        <Toolbar isFullSize={isFullSize} onFullSize={setFullSize} />
        <Findings />
        <div class="tl-main">
          <div class="tl-stage">
            <Graph isCovered={pane !== "graph"} />
            {pane === "table" && <Table />}
            {typeof pane === "object" && (
              <Tensor key={pane.tensor} id={pane.tensor} name={pane.name} />
            )}
            <div class="tl-notice" role="status">
              {notice}
            </div>
          </div>
          <Inspector />
        </div>
        {doc.diff && <Comparison />}
        <div class="tl-bottom">
          <Timeline />
          <Depth />
        </div>
      </div>
    </StoreContext.Provider>
  );
}
