/** A picture with its layout, and a free place for each title and each edge's label. */
import { useLayoutEffect, useMemo, useState } from "preact/hooks";
import type { Doc } from "../../document/document";
import { gapsIn, polylineOf, type Gap } from "../../graph/clearance";
import { inColumn } from "../../graph/column";
import { GAP, fromGraphviz, toDot, type Box, type Layout, type Size } from "../../graph/dot";
import { firstPicture, type Measure } from "../../graph/firstPicture";
import { runGraphviz } from "../../graph/layout";
import type { MetricName } from "../../graph/metrics";
import type { Edge, Item, Picture, View } from "../../graph/picture";
import { visible } from "../../graph/visible";
import type { Store } from "../../state/store";
import { MOST_CAPTIONED, extentOf, placeCaptions, type Caption } from "./captions";
import { PICKER, ROW, labelOf, measure, type Label } from "./labels";

/** Where a frame's title and its picker begin, from the frame's left side. */
export interface TitlePlace {
  x: number;
  pickerX: number;
  hasType: boolean;
  /** There is no gap for it, so the edges pass behind it. */
  coversEdges?: boolean;
}

export interface Scene {
  picture: Picture;
  labels: Map<Item, Label>;
  layout: Layout;
  titles: Map<Item, TitlePlace>;
  captions: Map<Edge, Caption>;
  /** A newer layout is on its way. */
  isStale?: boolean;
}

const MOST_WIDENINGS = 3;

/** There is none until the first picture has been chosen, for a pane of this size. */
export function useScene(store: Store, room: Size | undefined): Scene | undefined {
  const { doc, open, iterations, folded, isColumn, mostNumbers, hideMinor, showIdle, metric } =
    store.state;
  const isChoosing = useFirstPicture(store, room);
  const wanted = useMemo(
    () => (isChoosing ? undefined : labelled(doc, store.state, metric)),
    [doc, open, iterations, folded, isColumn, mostNumbers, hideMinor, showIdle, metric, isChoosing],
  );
  const [scene, setScene] = useState<Scene & { wanted: unknown }>();
  useLayoutEffect(() => {
    if (!wanted) return;
    let isWanted = true;
    layOut(wanted, () => isWanted).then(
      (made) => made && isWanted && setScene({ ...withCaptions(doc, made), wanted }),
      (error: Error) => store.set({ notice: error.message }),
    );
    return () => void (isWanted = false);
  }, [wanted]);
  return useMemo(() => scene && { ...scene, isStale: scene.wanted !== wanted }, [scene, wanted]);
}

/** Until the user acts, what is open follows the pane's size. Says whether it is being chosen. */
function useFirstPicture(store: Store, room: Size | undefined): boolean {
  const { doc, selected, isFirstPicture } = store.state;
  const task = useMemo(() => ({}), [doc.open, selected, room?.width, room?.height]);
  const [done, setDone] = useState<unknown>();
  useLayoutEffect(() => {
    if (!isFirstPicture || !room) return;
    let isWanted = true;
    const measurePicture: Measure = async (view, most) => {
      const trial = labelled(doc, view, store.state.metric);
      const least = { width: 0, height: trial.picture.rows * (ROW + GAP) - GAP };
      const made = least.height > most ? undefined : await layOut(trial, () => isWanted);
      return made?.layout ?? { ...least, height: isWanted ? least.height : Infinity };
    };
    firstPicture(doc, store.state, selected, room, measurePicture).then(
      ({ open, folded, isColumn, mostNumbers }) => {
        if (!isWanted) return;
        setDone(task);
        store.set({ open, folded, isColumn, mostNumbers });
      },
      (error: Error) => store.set({ notice: error.message }),
    );
    return () => void (isWanted = false);
  }, [task, isFirstPicture]);
  return isFirstPicture && done !== task;
}

type Labelled = Pick<Scene, "picture" | "labels">;
type LaidOut = Omit<Scene, "captions"> & { polylines: Layout["curves"] };

function labelled(doc: Doc, view: View, metric: MetricName | undefined): Labelled {
  const picture = visible(doc, view);
  const label = (item: Item) => labelOf(doc, item, view.mostNumbers, metric);
  return { picture, labels: new Map(picture.items.map((item) => [item, label(item)])) };
}

function withCaptions(doc: Doc, { picture, labels, layout, titles, polylines }: LaidOut): Scene {
  const occupied = occupiedBy(labels, layout, titles);
  const captions = placeCaptions(doc, picture, labels, layout.width, occupied, polylines);
  makeRoom(layout, [...captions.values()]);
  return { picture, labels, layout, titles, captions };
}

/** Graphviz sends edges through titles. So a frame whose title finds no gap is made wider,
 * except in a column. */
async function layOut(
  { picture, labels }: Labelled,
  isWanted: () => boolean,
): Promise<LaidOut | undefined> {
  const widths = new Map<Item, number>();
  for (const [item, label] of labels) {
    const [{ width }, picker] = [label, item.node.times ? PICKER : 0];
    // An edge comes down the middle of most frames, and the title must fit on one side of it.
    const roomy = Math.min(2 * Math.max(width, picker), width + 160);
    if (item.isFrame)
      widths.set(item, picture.isColumn ? Math.min(roomy, Math.max(width + picker, 380)) : roomy);
  }
  const sizeOf = (item: Item): Size => {
    const { width = 0, height = 0 } = labels.get(item) ?? {};
    return { width: widths.get(item) ?? width, height };
  };
  for (let attempt = 0; ; attempt++) {
    const json = picture.isColumn || (await runGraphviz(toDot(picture, sizeOf), isWanted));
    if (!json) return undefined;
    const layout = json === true ? inColumn(picture, sizeOf) : fromGraphviz(picture, json);
    const polylines = layout.curves.map(polylineOf);
    const titles = new Map<Item, TitlePlace>();
    let allFit = true;
    for (const [item, label] of labels) {
      const box = layout.boxes.get(item.id);
      if (!item.isFrame || !box) continue;
      const gaps = gapsIn({ ...box, height: ROW - 3 }, polylines);
      const place = placeTitle(
        item,
        label,
        gaps.map(({ x, width }) => ({ x: x - box.x, width })),
      );
      titles.set(
        item,
        place ?? { x: 0, pickerX: box.width - PICKER, hasType: false, coversEdges: true },
      );
      const needed = label.width - measure(label.type) + (item.node.times ? PICKER : 0);
      const widest = Math.max(0, ...gaps.map(({ width }) => width));
      if (!place) widths.set(item, box.width + needed - widest);
      allFit &&= place !== undefined;
    }
    const isLast = attempt === MOST_WIDENINGS || picture.edges.length > MOST_CAPTIONED;
    if (allFit || isLast || picture.isColumn) return { picture, labels, layout, titles, polylines };
  }
}

/** The boxes, and of each frame its title and its picker. */
function occupiedBy(labels: Scene["labels"], layout: Layout, titles: Scene["titles"]): Box[] {
  return [...labels].flatMap(([item, label]) => {
    const [box, title] = [layout.boxes.get(item.id), titles.get(item)];
    if (!box || !title) return box ?? [];
    const part = (x: number, width: number) => ({ x: box.x + x, y: box.y, width, height: ROW - 3 });
    return [part(title.x, label.width), ...(item.node.times ? [part(title.pickerX, PICKER)] : [])];
  });
}

/** Widens a layout to hold its captions. */
function makeRoom(layout: Layout, captions: Box[]): void {
  const [left, right] = extentOf(layout.width, captions);
  layout.width = right - left;
  for (const box of [...layout.boxes.values(), ...captions]) box.x -= left;
  for (const point of layout.curves.flat()) point[0] -= left;
}

function placeTitle(item: Item, label: Label, gaps: Gap[]): TitlePlace | undefined {
  for (const hasType of [true, false]) {
    const width = label.width - (hasType ? 0 : measure(label.type)) - 6;
    const own = gaps.find((gap) => gap.width >= width);
    if (!own) continue;
    const rest = { x: own.x + width, width: own.width - width };
    const last = gaps.map((gap) => (gap === own ? rest : gap)).findLast((g) => g.width >= PICKER);
    if (last || !item.node.times)
      return { x: own.x, pickerX: last ? last.x + last.width - PICKER : 0, hasType };
  }
  return undefined;
}
