/** The graph pane: asks for layouts, and keeps the user's place while they change. */
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Box, Point, Size } from "../../graph/dot";
import { METRICS, figuresOf } from "../../graph/metrics";
import { ancestry, nameOf } from "../../graph/tree";
import type { Item } from "../../graph/picture";
import { useStore } from "../../state/context";
import type { State } from "../../state/store";
import { Key, Ramp } from "../plots/Plot";
import { scaleOf } from "../plots/scale";
import { rootOf } from "../root";
import { Drawing } from "./Drawing";
import { Minimap } from "./Minimap";
import { useScene, type Scene } from "./scene";
import { MARGIN, Viewport, roomIn } from "./viewport";

const topOf = (box: Box): Point => [box.x + box.width / 2, box.y];

export function Graph({ isCovered }: { isCovered: boolean }) {
  const store = useStore();
  const { doc, metric, attention, hideMinor, showIdle } = store.state;
  const [room, setRoom] = useState<Size>();
  const scene = useScene(store, room);
  const [pane, svg] = [useRef<HTMLDivElement>(null), useRef<SVGSVGElement>(null)];
  const [viewport, setViewport] = useState<Viewport>();
  const last = useRef<{ scene?: Scene; attention?: State["attention"]; hadFocus?: boolean }>(
    {},
  ).current;
  const figures = useMemo(() => (metric ? figuresOf(doc, metric) : []), [metric, doc]);
  const scale = useMemo(() => scaleOf(figures), [figures]);
  const hasBad = figures.some((figure) => figure !== undefined && !Number.isFinite(figure));

  function fit(view: Viewport, isReadable: boolean) {
    const boxes = last.scene?.layout.boxes;
    const first = boxes?.get(
      last.scene?.picture.items.find((item) => item.node.kind !== "input")?.id ?? "",
    );
    view.fit(isReadable, first && topOf(first));
    const selected = boxes?.get(store.state.selected ?? "");
    if (selected && isReadable) view.show(selected);
  }

  useLayoutEffect(() => {
    if (!pane.current || !svg.current) return;
    const view = new Viewport(pane.current, svg.current);
    setViewport(view);
    setRoom(roomIn(view.pane));
    // A notebook detaches cells that are out of sight, which resets their scrolling.
    let middle: Point | undefined;
    pane.current.addEventListener("scroll", () => {
      if (view.pane.clientWidth)
        middle = view.toPicture([view.pane.clientWidth / 2, view.pane.clientHeight / 2]);
    });
    const observer = new ResizeObserver(() => {
      view.resize();
      if (view.pane.clientWidth) setRoom(roomIn(view.pane));
      if (view.isTouched && middle) view.place(middle);
      else fit(view, true);
    });
    observer.observe(pane.current);
    return () => observer.disconnect();
  }, []);

  last.hadFocus =
    pane.current?.contains(rootOf(pane.current).activeElement) ||
    (last.hadFocus && document.activeElement === document.body);
  useLayoutEffect(() => {
    if (!scene || scene.isStale || !viewport) return;
    const before = last.scene?.layout;
    const request = attention === last.attention ? undefined : attention;
    Object.assign(last, { scene, attention });
    const heldId = [
      request?.id,
      store.state.selected,
      ...scene.picture.items.map(({ id }) => id),
    ].find((id = "") => before?.boxes.has(id) && scene.layout.boxes.has(id));
    const [old, held] = [before?.boxes.get(heldId ?? ""), scene.layout.boxes.get(heldId ?? "")];
    const at = old && viewport.toPane(topOf(old));
    viewport.resize(scene.layout);
    viewport.isTouched ||= request?.action === "hold";
    if (!viewport.isTouched && before !== scene.layout) fit(viewport, true);
    else if (held && at) viewport.place(topOf(held), at);
    const target = request?.action === "show" && scene.layout.boxes.get(request.id);
    if (target) viewport.show(target);
    if (last.hadFocus && request)
      pane.current?.querySelector<SVGElement>("[tabindex='0']")?.focus({ preventScroll: true });
  }, [scene, attention, viewport]);

  function onKeyDown(event: KeyboardEvent) {
    const items = scene?.picture.items.filter((item) => !item.ghost) ?? [];
    const focused = (event.target as Element).closest("[data-node]")?.getAttribute("data-node");
    const at = items.findIndex(({ id }) => id === focused);
    const item = items[at];
    if (!item || event.ctrlKey || event.metaKey || event.altKey) return;
    // A fold gives up the member that the selection moves into.
    const show = (other?: Item) =>
      other && store.show((other.members?.at(items.indexOf(other) < at ? -1 : 0) ?? other).id);
    const turn = (by: number) => {
      const repeat = ancestry(doc, item.id).findLast((id) => doc.nodes[id]?.times);
      if (repeat)
        void store.chooseIteration(repeat, (store.state.iterations.get(repeat) ?? 0) + by);
    };
    const action = {
      ArrowDown: () => show(items[at + 1]),
      ArrowUp: () => show(items[at - 1]),
      ArrowRight: () => (item.isFrame ? show(items[at + 1]) : store.toggle(item.id)),
      ArrowLeft: () => (item.isFrame ? store.toggle(item.id) : show(item.parent)),
      Home: () => show(items[0]),
      End: () => show(items.at(-1)),
      Enter: () =>
        store.state.selected === item.id ? store.toggle(item.id) : store.select(item.id),
      " ": () => store.select(item.id),
      "]": () => turn(1),
      "[": () => turn(-1),
      "+": () => viewport?.zoom(1.25),
      "-": () => viewport?.zoom(0.8),
      f: () => viewport && fit(viewport, false),
    }[event.key];
    if (!action) return;
    void action();
    event.preventDefault();
  }

  function onWheel(event: WheelEvent) {
    if (
      !viewport ||
      !(event.ctrlKey || event.metaKey || viewport.pane.closest(".tl-fill, :popover-open"))
    )
      return;
    event.preventDefault();
    const { left, top } = viewport.pane.getBoundingClientRect();
    const factor = Math.exp(-Math.min(Math.max(event.deltaY, -60), 60) / 200);
    viewport.isTouched = true;
    if (event.ctrlKey || event.metaKey)
      viewport.zoom(factor, [event.clientX - left, event.clientY - top]);
    else viewport.pane.scrollBy(event.deltaX, event.deltaY);
  }

  const { width = 0, height = 0 } = scene?.layout ?? {};
  return (
    <div class="tl-graph" inert={isCovered}>
      <div class="tl-graphbar">
        <Breadcrumbs />
        {scene?.picture.hasIdle && (
          <label title="Show the ops that feed nothing, such as checks of a mask">
            <input
              type="checkbox"
              checked={showIdle}
              onChange={() => store.showBookkeeping(!showIdle)}
            />{" "}
            Bookkeeping
          </label>
        )}
        <label title="Hide views, casts and other ops that only rearrange numbers">
          <input
            type="checkbox"
            checked={hideMinor}
            onChange={() => store.set({ hideMinor: !hideMinor })}
          />{" "}
          Fold views
        </label>
        <button
          aria-label="Zoom out"
          title="Zoom out (-, or Ctrl and the wheel)"
          onClick={() => viewport?.zoom(0.8)}
        >
          −
        </button>
        <button
          aria-label="Zoom in"
          title="Zoom in (+, or Ctrl and the wheel)"
          onClick={() => viewport?.zoom(1.25)}
        >
          +
        </button>
        <button title="Fit the whole graph (f)" onClick={() => viewport && fit(viewport, false)}>
          Fit
        </button>
      </div>
      <div
        ref={pane}
        class="tl-pane"
        aria-busy={!scene || scene.isStale}
        onKeyDown={onKeyDown}
        onWheel={onWheel}
        onPointerDown={(event) => event.button === 0 && viewport?.drag(event)}
      >
        <svg
          ref={svg}
          class="tl-picture"
          role="group"
          aria-label="Graph"
          viewBox={`${-MARGIN} ${-MARGIN} ${width + 2 * MARGIN} ${height + 2 * MARGIN}`}
        >
          {scene && <Drawing scene={scene} scale={scale} />}
        </svg>
      </div>
      <div class="tl-margin">
        {scene && viewport && <Minimap scene={scene} viewport={viewport} />}
      </div>
      {metric && (
        <div class="tl-legend" data-legend={METRICS[metric].label}>
          {METRICS[metric].label}
          {metric === "attribution" && ` for ${doc.attribution?.of}, by size`}
          {scale && <Ramp scale={scale} format={METRICS[metric].format} />}
          {hasBad && <Key mark="bad">NaN or inf</Key>}
          {!scale && !hasBad && ": none above zero"}
        </div>
      )}
    </div>
  );
}

function Breadcrumbs() {
  const store = useStore();
  const { doc, selected } = store.state;
  const path = selected
    ? ancestry(doc, selected).filter((id) => doc.nodes[id]?.kind === "call" || id === selected)
    : [];
  return (
    <div class="tl-crumbs" role="group" aria-label="Breadcrumbs">
      {!path.length && (
        <span class="tl-quiet">Click a node to inspect it, double-click to open it.</span>
      )}
      {path.map((id) => {
        const node = doc.nodes[id];
        return (
          node && (
            <button class="tl-link" title={nameOf(doc, node)} onClick={() => store.show(id)}>
              {node.label}
            </button>
          )
        );
      })}
    </div>
  );
}
