/** Draws a laid-out picture as SVG. */
import { useMemo } from "preact/hooks";
import { clip, formatShape } from "../format";
import type { Box, Layout, Point } from "../graph/dot";
import { METRICS, type Scale } from "../graph/metrics";
import { ancestry, covers, moduleOf, nameOf } from "../graph/tree";
import { reach, type Edge, type Item, type Picture } from "../graph/visible";
import { lookup } from "../schema";
import { FONT, NOTE, ROW, type Label } from "./labels";
import { useStore } from "./state";
import { MARGIN } from "./viewport";

export interface Scene {
  picture: Picture;
  labels: Map<Item, Label>;
  layout: Layout;
  /** A newer layout is on its way. */
  isStale?: boolean;
}

export const heat = (position: number) =>
  `color-mix(in srgb, var(--tl-heat) ${Math.round(6 + 56 * position)}%, var(--tl-bg))`;

export function Drawing({
  scene: { picture, labels, layout },
  scale,
}: {
  scene: Scene;
  scale?: Scale;
}) {
  const { doc, selected, light, finding } = useStore().state;
  // If the selection is inside a closed node, that node stands for it.
  const shownId = selected && ancestry(doc, selected).findLast((id) => layout.boxes.has(id));
  const lit = useMemo(() => {
    const direction = light ?? (finding && "upstream");
    if (!shownId || !direction) return undefined;
    const found = reach(picture, shownId, direction);
    for (const item of picture.items)
      if (finding?.related.some((op) => covers(item.node, { op }))) found.add(item);
    return found;
  }, [picture, shownId, light, finding]);
  const placed = picture.items.flatMap((item) => {
    const [box, label] = [layout.boxes.get(item.id), labels.get(item)];
    return box && label ? { item, box, label } : [];
  });
  const labelled = new Set<number | null>();
  return (
    <g style={{ fontFamily: FONT }}>
      <rect
        class="tl-paper"
        x={-MARGIN}
        y={-MARGIN}
        width={layout.width + 2 * MARGIN}
        height={layout.height + 2 * MARGIN}
      />
      {placed.map(
        ({ item, box }) =>
          item.isFrame && (
            <rect key={item.id} class={`tl-frame tl-frame-${item.node.kind}`} rx={7} {...box} />
          ),
      )}
      {picture.edges.map((edge, at) => {
        const isFirst = !labelled.has(edge.value);
        labelled.add(edge.value);
        const state = !lit ? "" : lit.has(edge.from) && lit.has(edge.to) ? "tl-lit" : "tl-dim";
        return (
          <Arrow edge={edge} points={layout.curves[at] ?? []} hasText={isFirst} state={state} />
        );
      })}
      {placed.map((each, at) => (
        <NodeBox
          key={each.item.id}
          {...each}
          scale={scale}
          isSelected={each.item.id === shownId}
          isTabStop={shownId ? each.item.id === shownId : at === 0}
          state={!lit || each.item.isFrame ? "" : lit.has(each.item) ? "tl-lit" : "tl-dim"}
        />
      ))}
      {placed.map(
        ({ item, box }) =>
          item.isFrame && item.node.times && <Picker key={item.id} item={item} box={box} />,
      )}
    </g>
  );
}

function Arrow({
  edge,
  points,
  hasText,
  state,
}: {
  edge: Edge;
  points: Point[];
  hasText: boolean;
  state: string;
}) {
  const { doc } = useStore().state;
  const [start, base, tip] = [points[0], points.at(-2), points.at(-1)];
  if (!start || !base || !tip) return null;
  const [across, down] = [(tip[0] - base[0]) / 2, (tip[1] - base[1]) / 2];
  const value = lookup(doc.values, edge.value);
  const isNumber = value?.role === "number";
  const name = edge.from.node.kind === "input" ? "" : clip(value?.name ?? "", 22);
  // A box shows its own output's shape, so the edge repeats it only where there are several.
  const isShown = edge.from.node.outputs.length === 1 && edge.from.node.outputs[0] === edge.value;
  const text = `${name} ${value && !isShown && !isNumber ? formatShape(value) : ""}`.trim();
  return (
    <g class={`tl-edge ${state} ${isNumber ? "tl-thin" : ""}`}>
      {value && <title>{`${value.name ?? ""} ${formatShape(value)} ${value.dtype}`}</title>}
      <path d={`M${start.join()}C${points.slice(1, -1).join(" ")}`} />
      <polygon
        points={[tip, [base[0] - down, base[1] + across], [base[0] + down, base[1] - across]].join(
          " ",
        )}
      />
      {hasText && text && (
        <text x={start[0] + 6} y={start[1] + 9}>
          {text}
        </text>
      )}
    </g>
  );
}

interface BoxProps {
  item: Item;
  box: Box;
  label: Label;
  scale?: Scale;
  isSelected: boolean;
  isTabStop: boolean;
  state: string;
}

function NodeBox({ item, box, label, scale, isSelected, isTabStop, state }: BoxProps) {
  const store = useStore();
  const { doc, metric } = store.state;
  const { id, node, isFrame, ghost } = item;
  const figure = metric && !isFrame ? METRICS[metric].of(doc, node) : undefined;
  const isBad = figure !== undefined && !Number.isFinite(figure);
  const fill = scale && figure && !isBad ? heat(scale.position(figure)) : undefined;
  const severity = isBad ? "error" : label.finding?.severity;
  const kind = isFrame ? "title" : ghost ? "ghost" : node.kind;
  const activate = () => (ghost ? store.choosePass(ghost.repeat, ghost.pass) : store.select(id));
  return (
    <g
      class={`tl-node tl-${kind} ${state} ${severity ? `tl-${severity}` : ""} ${isSelected ? "tl-selected" : ""} ${metric ? "tl-plain" : ""}`}
      transform={`translate(${box.x} ${box.y})`}
      data-node={id}
      data-module={moduleOf(doc, node)?.path}
      data-op={node.kind === "op" ? node.ref : undefined}
      role="button"
      tabindex={isTabStop ? 0 : -1}
      aria-label={[label.name, label.type, label.shape, ...label.notes, label.finding?.severity]
        .filter(Boolean)
        .join(" ")}
      aria-expanded={node.opens ? isFrame : undefined}
      aria-current={isSelected}
      onClick={activate}
      onDblClick={() => store.toggle(id)}
    >
      <title>{label.finding?.message ?? nameOf(doc, node)}</title>
      <rect
        width={box.width}
        height={isFrame ? ROW - 3 : box.height}
        rx={node.kind === "input" || node.kind === "output" ? 12 : 5}
        style={{ fill }}
      />
      <text x={isFrame ? 8 : box.width / 2} y={isFrame ? ROW / 2 - 1 : ROW / 2}>
        {node.opens && (
          <tspan
            class="tl-chevron"
            onClick={() => store.toggle(id)}
            onDblClick={(event) => event.stopPropagation()}
          >
            {isFrame ? "▾ " : "▸ "}
          </tspan>
        )}
        {label.finding && (
          <tspan class="tl-sign">{label.finding.severity === "error" ? "✖ " : "▲ "}</tspan>
        )}
        <tspan class="tl-name">{label.name}</tspan>
        {label.type && <tspan class="tl-type" dx={3}>{` ${label.type}`}</tspan>}
        {label.shape && <tspan class="tl-shape" dx={3}>{` ${label.shape}`}</tspan>}
      </text>
      {label.notes.map((note, at) => (
        <text class="tl-note" x={box.width / 2} y={ROW + NOTE * at + 3}>
          {note}
        </text>
      ))}
      {metric && figure !== undefined && (
        <text class="tl-figure" x={Math.min(box.width / 2 - 8, 40)} y={-6}>
          {METRICS[metric].format(figure)}
        </text>
      )}
    </g>
  );
}

function Picker({ item: { id, node }, box }: { item: Item; box: Box }) {
  const store = useStore();
  const pass = store.state.passes.get(id) ?? 0;
  return (
    <foreignObject x={box.x + box.width - 122} y={box.y + 1} width={120} height={ROW - 3}>
      <div class="tl-picker" onPointerDown={(event) => event.stopPropagation()}>
        <button
          aria-label="Previous iteration"
          disabled={!pass}
          onClick={() => store.choosePass(id, pass - 1)}
        >
          ‹
        </button>
        <input
          type="number"
          aria-label={`Iteration of ${node.label}, from 0`}
          min={0}
          max={(node.times ?? 1) - 1}
          value={pass}
          onChange={({ currentTarget }) => store.choosePass(id, currentTarget.valueAsNumber)}
        />
        <button
          aria-label="Next iteration"
          disabled={pass + 1 === node.times}
          onClick={() => store.choosePass(id, pass + 1)}
        >
          ›
        </button>
      </div>
    </foreignObject>
  );
}
