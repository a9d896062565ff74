/** Draws a laid-out picture as SVG. */
import { useMemo, useState } from "preact/hooks";
import { hasAxis, shapeText } from "../../document/axes";
import { lookup } from "../../document/document";
import type { Box, Point } from "../../graph/dot";
import { METRICS } from "../../graph/metrics";
import { ancestry, covers, moduleOf, nameOf, opOf } from "../../graph/tree";
import type { Edge, Item } from "../../graph/picture";
import { reach } from "../../graph/visible";
import { useStore } from "../../state/context";
import { heat } from "../plots/Plot";
import type { Scale } from "../plots/scale";
import { Shape } from "../Shape";
import { leadOf, type Caption } from "./captions";
import { FONT, NOTE, PICKER, ROW, measure, type Label } from "./labels";
import type { Scene, TitlePlace } from "./scene";
import { MARGIN } from "./viewport";

export function Drawing({
  scene: { picture, labels, layout, titles, captions },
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
      if (finding?.related_ops.some((index) => covers(item.node, { kind: "op", index })))
        found.add(item);
    return found;
  }, [picture, shownId, light, finding]);
  const placed = picture.items.flatMap((item) => {
    const [box, label] = [layout.boxes.get(item.id), labels.get(item)];
    return box && label ? { item, box, label } : [];
  });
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
            <rect
              key={item.id}
              class={`tl-frame tl-frame-${item.node.kind} ${item.id === shownId ? "tl-selected" : ""}`}
              rx={7}
              {...box}
            />
          ),
      )}
      {picture.edges.map((edge, at) => {
        const state = !lit ? "" : lit.has(edge.from) && lit.has(edge.to) ? "tl-lit" : "tl-dim";
        return (
          <Arrow
            edge={edge}
            points={layout.curves[at] ?? []}
            caption={captions.get(edge)}
            state={state}
          />
        );
      })}
      {placed.map((each, at) => (
        <NodeBox
          key={each.item.id}
          {...each}
          scale={scale}
          title={titles.get(each.item)}
          isSelected={each.item.id === shownId}
          isTabStop={shownId ? each.item.id === shownId : at === 0}
          state={!lit || each.item.isFrame ? "" : lit.has(each.item) ? "tl-lit" : "tl-dim"}
        />
      ))}
      {placed.map(
        ({ item, box }) =>
          item.isFrame &&
          item.node.times > 0 && (
            <Picker
              key={item.id}
              item={item}
              x={box.x + (titles.get(item)?.pickerX ?? 0)}
              y={box.y}
            />
          ),
      )}
    </g>
  );
}

function Arrow({
  edge,
  points,
  caption,
  state,
}: {
  edge: Edge;
  points: Point[];
  caption?: Caption;
  state: string;
}) {
  const { doc, axis } = useStore().state;
  const [start, base, tip] = [points[0], points.at(-2), points.at(-1)];
  if (!start || !base || !tip) return null;
  const [across, down] = [(tip[0] - base[0]) / 2, (tip[1] - base[1]) / 2];
  const value = lookup(doc.values, edge.value);
  const kind = edge.value === null ? "tl-order" : value?.role === "number" ? "tl-thin" : "";
  const isOnAxis = hasAxis(doc, [edge.value, ...(edge.others ?? [])], axis);
  return (
    <g class={`tl-edge ${state} ${kind} ${isOnAxis ? "tl-on-axis" : ""}`}>
      {value && (
        <title>{`${value.name ?? ""} ${shapeText(doc, value, "long")} ${value.dtype}`}</title>
      )}
      <path d={`M${start.join()}C${points.slice(1, -1).join(" ")}`} />
      <polygon
        points={[tip, [base[0] - down, base[1] + across], [base[0] + down, base[1] - across]].join(
          " ",
        )}
      />
      {caption && (
        <text x={caption.x} y={caption.y + caption.height / 2}>
          {leadOf(caption)}
          {caption.shape && <Shape {...caption.shape} isSvg />}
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
  title?: TitlePlace;
  isSelected: boolean;
  isTabStop: boolean;
  state: string;
}

function NodeBox({ item, box, label, scale, title, isSelected, isTabStop, state }: BoxProps) {
  const store = useStore();
  const { doc, metric, axis } = store.state;
  const { id, node, isFrame, ghost, members } = item;
  const figure = metric && !isFrame ? METRICS[metric].of(doc, node) : undefined;
  const isBad = figure !== undefined && !Number.isFinite(figure);
  const fill =
    scale && figure && !isBad && !label.isParting
      ? heat(scale.position(Math.abs(figure)))
      : undefined;
  const severity = isBad ? "error" : label.finding?.severity;
  const isEdit = opOf(doc, node)?.is_edit;
  const kind = isFrame ? "title" : ghost || members ? "ghost" : isEdit ? "op tl-edit" : node.kind;
  const isOnAxis = !isFrame && hasAxis(doc, node.outputs, axis);
  const shapes = label.shaped.map((value) => shapeText(doc, value, "long"));
  const names = members?.map((each) => nameOf(doc, each.node)).join(", ");
  function activate() {
    if (ghost) void store.chooseIteration(ghost.repeat, ghost.iteration);
    else if (members) store.unfold(members.map((each) => each.id));
    else store.select(id);
  }
  return (
    <g
      class={`tl-node tl-${kind} ${state} ${severity ? `tl-${severity}` : ""} ${isSelected ? "tl-selected" : ""} ${metric ? "tl-plain" : ""} ${isOnAxis ? "tl-on-axis" : ""}`}
      transform={`translate(${box.x} ${box.y})`}
      data-node={id}
      data-parting={label.isParting || undefined}
      data-fold={members?.length}
      data-module={moduleOf(doc, node)?.path}
      data-op={node.kind === "op" ? node.ref : undefined}
      data-event={node.kind === "event" ? doc.events[node.ref ?? -1]?.kind : undefined}
      role="button"
      tabindex={isTabStop ? 0 : -1}
      aria-label={[
        label.variable && `${label.variable} =`,
        label.name,
        label.type,
        label.shape,
        label.scalar,
        ...label.notes,
        label.finding?.severity,
      ]
        .filter(Boolean)
        .join(" ")}
      aria-expanded={node.opens ? isFrame : undefined}
      aria-current={isSelected}
      onClick={activate}
      onDblClick={() => store.toggle(id)}
    >
      <title>{[label.finding?.headline ?? names ?? nameOf(doc, node), ...shapes].join("\n")}</title>
      <rect
        width={box.width}
        height={isFrame ? ROW - 3 : box.height}
        rx={node.kind === "input" || node.kind === "output" ? 12 : 5}
        style={{ fill }}
      />
      {title?.coversEdges && (
        <path
          class="tl-backing"
          d={`M4 3h${label.width - measure(label.type) - 10}v${ROW - 8}H4z`}
        />
      )}
      <text x={title ? title.x + 6 : box.width / 2} y={isFrame ? ROW / 2 - 1 : ROW / 2}>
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
        {label.variable && <tspan class="tl-variable">{`${label.variable} = `}</tspan>}
        <tspan class="tl-name">{label.name}</tspan>
        {label.type && title?.hasType !== false && (
          <tspan class="tl-type" dx={3}>{` ${label.type}`}</tspan>
        )}
        {label.shape && (
          <tspan class="tl-shape" dx={3}>
            {label.shaped.map((value, at) => [
              at ? ", " : " ",
              <Shape value={value} form="plain" isSvg />,
            ])}
            {label.more}
          </tspan>
        )}
        {label.scalar && <tspan class="tl-note" dx={3}>{` ${label.scalar}`}</tspan>}
        {label.figure && <tspan class="tl-figure" dx={3}>{` ${label.figure}`}</tspan>}
      </text>
      {label.notes.map((note, at) => (
        <text class="tl-note" x={box.width / 2} y={ROW + NOTE * at + 3}>
          {note}
        </text>
      ))}
    </g>
  );
}

function Picker({ item: { id, node }, x, y }: { item: Item; x: number; y: number }) {
  const store = useStore();
  const shown = store.state.iterations.get(id) ?? 0;
  // Without this, any redraw would put the old number back over what is being typed.
  const [typed, setTyped] = useState<string>();
  async function choose({ value, valueAsNumber }: HTMLInputElement) {
    await store.chooseIteration(id, valueAsNumber);
    setTyped((now) => (now === value ? undefined : now));
  }
  return (
    <foreignObject x={x} y={y + 1} width={PICKER - 2} height={ROW - 3}>
      <div class="tl-picker" onPointerDown={(event) => event.stopPropagation()}>
        <button
          aria-label="Previous iteration"
          disabled={!shown}
          onClick={() => store.chooseIteration(id, shown - 1)}
        >
          ‹
        </button>
        <input
          type="number"
          aria-label={`Iteration of ${node.label}, from 0`}
          min={0}
          max={node.times - 1}
          value={typed ?? shown}
          onInput={({ currentTarget }) => setTyped(currentTarget.value)}
          onChange={({ currentTarget }) => choose(currentTarget)}
          onBlur={() => setTyped(undefined)}
        />
        <button
          aria-label="Next iteration"
          disabled={shown + 1 === node.times}
          onClick={() => store.chooseIteration(id, shown + 1)}
        >
          ›
        </button>
      </div>
    </foreignObject>
  );
}
