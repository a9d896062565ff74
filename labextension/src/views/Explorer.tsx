/** The explorer as a whole: lays out the views, and ties them to the notebook. */
import type { ComponentChildren } from "preact";
import { useEffect, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Doc } from "../document/document";
import { annotationsOf, targetAt } from "../graph/sources";
import type { Move } from "../graph/stepping";
import type { Host } from "../host";
import type { Kernel } from "../kernel/kernel";
import { StoreContext, useNewStore } from "../state/context";
import type { Store } from "../state/store";
import { Graph } from "./graph/Graph";
import { Inspector } from "./inspector/Inspector";
import { LineShapes } from "./lineShapes";
import { Profile } from "./profile/Profile";
import { Formulas } from "./reading/Formulas";
import { Loss } from "./reading/Loss";
import { rootOf } from "./root";
import { pointing } from "./Shape";
import { Table } from "./table/Table";
import { Tensor } from "./tensor/Tensor";
import { Timeline } from "./timeline/Timeline";
import { Toolbar } from "./toolbar/Toolbar";
import { Findings } from "./verdict/Findings";
import { Banner } from "./whatif/Banner";

// As in pdb: step, next and return. With Shift they go back.
const MOVES: Record<string, Move> = { s: "into", n: "over", r: "out" };
const GRAPH_KEYS = /^(Arrow\w+|[[\]+\-f])$/;

interface Props {
  source: Doc;
  kernel?: Kernel;
  host?: Host;
  /** For an edited run: its banner, and the size, which it shares with the trace that it replaces. */
  banner?: ComponentChildren;
  fullSize?: [boolean, (isFullSize: boolean) => void];
}

export function Explorer({ source, kernel, host, banner, fullSize }: Props) {
  const store = useNewStore(source, kernel, host);
  const { doc, pane, notice, scenario } = store.state;
  const element = useRef<HTMLDivElement>(null);
  const ownFullSize = useState(false);
  const [isFullSize, setFullSize] = fullSize ?? ownFullSize;
  useLinkToCells(store, source);

  // A popover lies above the whole page, whatever contains or clips the notebook's cell.
  useLayoutEffect(() => {
    if (isFullSize) element.current?.showPopover();
  }, [isFullSize, scenario]);

  // If the focused element goes away or is disabled, the keys must not fall to the notebook.
  const focused = element.current && rootOf(element.current).activeElement;
  // An edited run and its trace take each other's place, and the button that did it goes away.
  const takesOver = useRef(Boolean(banner));
  const hadFocus = takesOver.current || Boolean(focused && element.current?.contains(focused));
  useLayoutEffect(() => {
    takesOver.current = Boolean(scenario);
    if (hadFocus && (document.activeElement === document.body || focused?.matches(":disabled")))
      element.current?.focus({ preventScroll: true });
  });

  function onKeyDown(event: KeyboardEvent) {
    const target = event.target as Element;
    const isTyping = target.matches("input:not([type=range], [type=checkbox])");
    if (isTyping || event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey)
      return;
    const move = MOVES[event.key.toLowerCase()];
    const usesArrows = target.closest(
      ".tl-pane, select, [type=range], .tl-code, .tl-inspector:focus",
    );
    if (move) void store.move(move, event.shiftKey ? -1 : 1);
    else if (event.key === "/")
      element.current?.querySelector<HTMLElement>("[type=search]")?.focus();
    else if (event.key === "Escape" && pane !== "graph") store.set({ pane: "graph" });
    else if (event.key === "Escape" && isFullSize) setFullSize(false);
    else if (pane === "graph" && !usesArrows && GRAPH_KEYS.test(event.key)) handToGraph(event.key);
    else return;
    event.preventDefault();
  }

  function handToGraph(key: string) {
    const node = element.current?.querySelector<SVGElement>(".tl-node[tabindex='0']");
    node?.focus({ preventScroll: true });
    node?.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true, cancelable: true }));
  }

  if (scenario) {
    const banner = <Banner store={store} scenario={scenario} />;
    const shared = { host, banner, fullSize: fullSize ?? ownFullSize };
    return <Explorer source={scenario.doc} kernel={scenario.kernel} {...shared} />;
  }
  return (
    <StoreContext.Provider value={{ store }}>
      <div
        ref={element}
        class="tl-explorer"
        popover={isFullSize ? "manual" : undefined}
        tabIndex={-1}
        onKeyDown={onKeyDown}
        {...pointing(store)}
      >
        <Toolbar isFullSize={isFullSize} onFullSize={setFullSize} />
        {banner}
        <Findings />
        <div class="tl-main">
          <div class="tl-stage">
            <Graph isCovered={pane !== "graph"} />
            {pane === "table" && <Table />}
            {pane === "profile" && doc.profile && (
              <Profile
                profile={doc.profile}
                startsWithTime={doc.findings.slice(0, 1).some(({ kind }) => kind !== "leak")}
              />
            )}
            {typeof pane === "object" &&
              (pane.shows === "loss" ? (
                <Loss {...pane} />
              ) : pane.shows === "formulas" ? (
                <Formulas key={pane.value} value={pane.value} />
              ) : (
                <Tensor key={`${pane.value} ${pane.call} ${pane.attention?.ops}`} {...pane} />
              ))}
            <div class="tl-notice" role="status">
              {notice}
            </div>
          </div>
          <Inspector />
        </div>
        <Timeline />
      </div>
    </StoreContext.Provider>
  );
}

/** The cursor in a cell selects a node, and the cell shows the trace's shapes and findings. */
function useLinkToCells(store: Store, source: Doc): void {
  const { host, kernel } = store;
  const { files } = store.state.doc;
  const lineShapes = useMemo(() => new LineShapes(store), []);
  useEffect(() => lineShapes.light(), [store.state.axis]);
  const annotations = useMemo(
    () => (kernel?.isLive && !source.diff ? annotationsOf(source, lineShapes.draw) : undefined),
    [source, kernel],
  );
  useEffect(
    () =>
      host?.link({
        files: Object.values(files).filter((file) => file.is_cell),
        annotations,
        onCursor(file, line, col) {
          const target = targetAt(store.state.doc, file, line, col, store.node?.ops.start);
          if (target) void store.reveal(target);
        },
        onChange: () => store.set({}),
      }),
    [host, files, annotations],
  );
}
