/** The gradient's norm, or a diff's error, from the first layer to the last. */
import { useState } from "preact/hooks";
import { formatNumber } from "../format";
import { scaleOf } from "../graph/metrics";
import { covers } from "../graph/tree";
import { useStore } from "./state";

export function Depth() {
  const store = useStore();
  const { doc } = store.state;
  const [hovered, setHovered] = useState<number>();
  const title = doc.diff ? "Error by depth" : "Gradient norm by depth";
  const scale = scaleOf(doc.depth.map((point) => point[3]));
  const targets = doc.depth.map(([kind, index]) =>
    kind === "op" ? { op: index } : { call: index },
  );
  const isSelected = targets.map(
    (target) => store.node !== undefined && covers(store.node, target),
  );
  const current = Math.max(isSelected.indexOf(true), 0);
  const point = doc.depth[hovered ?? (store.node ? isSelected.indexOf(true) : -1)];

  function choose(at: number) {
    const target = targets[at];
    if (target) void store.reveal(target);
  }

  function onKeyDown(event: KeyboardEvent) {
    const by = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (!by) return;
    choose(isSelected.includes(true) ? current + by : 0);
    event.preventDefault();
  }

  return (
    <div class="tl-depth" data-panel="depth">
      <div class="tl-controls">
        <b>{title}</b>
        <span class="tl-quiet">
          {point
            ? `${point[2]}: ${formatNumber(point[3], 3)}`
            : doc.depth.length
              ? `input to output, log scale${doc.depth.some((each) => !Number.isFinite(each[3])) ? "; a cross is not finite" : ""}`
              : "none to show"}
        </span>
      </div>
      {doc.depth.length > 0 && (
        <div class="tl-plot">
          <div class="tl-axis">
            <span>{formatNumber(scale?.high, 2)}</span>
            <span>{formatNumber(scale?.low, 2)}</span>
          </div>
          <svg
            role="slider"
            tabindex={0}
            aria-label={title}
            aria-valuemin={0}
            aria-valuemax={doc.depth.length - 1}
            aria-valuenow={current}
            aria-valuetext={doc.depth[current]?.[2]}
            viewBox={`0 0 ${doc.depth.length} 1`}
            preserveAspectRatio="none"
            onKeyDown={onKeyDown}
            onPointerLeave={() => setHovered(undefined)}
          >
            {doc.depth.map(([, , name, number], at) => {
              const isBad = !Number.isFinite(number);
              const height = number > 0 ? 0.12 + 0.88 * (scale?.position(number) ?? 0) : 0.02;
              return (
                <g
                  class={isBad ? "tl-bad" : isSelected[at] ? "tl-here" : ""}
                  data-depth={name}
                  onClick={() => choose(at)}
                  onPointerEnter={() => setHovered(at)}
                >
                  <rect class="tl-hit" x={at} width={1} height={1} />
                  {isBad ? (
                    <path d={`M${at + 0.2} 0.2l0.6 0.6m0 -0.6l-0.6 0.6`} />
                  ) : (
                    <rect x={at + 0.08} y={1 - height} width={0.84} height={height} />
                  )}
                </g>
              );
            })}
          </svg>
        </div>
      )}
    </div>
  );
}
