/** The gradient's norm, or a diff's error, from the first layer to the last. */
import { useState } from "preact/hooks";
import { formatNumber } from "../../format";
import { covers } from "../../graph/tree";
import { useStore } from "../../state/context";
import { Key, Plot } from "../plots/Plot";
import { UNIT, entryTicks, rounded, scaleOf, ticksOf } from "../plots/scale";

export function Depth() {
  const store = useStore();
  const { depth, diff, passes, totals } = store.state.doc;
  const [hovered, setHovered] = useState<number>();
  const title = diff ? "Error by depth" : "Gradient flow";
  // The axis reaches below the smallest number, so that its bar has a height.
  const scale = rounded(scaleOf(depth.flatMap(({ number }) => [number, number / 2])) ?? UNIT);
  const isSelected = depth.map((point) => store.node !== undefined && covers(store.node, point));
  const current = isSelected.indexOf(true);
  const point = depth[hovered ?? current];

  function choose(at: number) {
    const chosen = depth[at];
    if (chosen) void store.reveal({ kind: chosen.kind, index: chosen.index }, { panel: "verdict" });
  }

  function onKeyDown(event: KeyboardEvent) {
    const by = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (!by) return;
    choose(current < 0 ? 0 : current + by);
    event.preventDefault();
  }

  const isProbe = passes.at(-1)?.kind === "probe";
  const origin = isProbe ? "from a trial pass" : totals.steps > 1 ? "in the first step" : "";
  return (
    <section data-panel="depth">
      <h4>
        {title}
        <span class="tl-quiet">
          {point ? `${point.label}: ${formatNumber(point.number, 3)}` : !diff && origin}
        </span>
      </h4>
      {depth.length ? (
        <Plot
          up={ticksOf(scale, 4)}
          across={entryTicks(
            depth.map(({ label }) => label),
            3,
          )}
          upTitle={diff ? "relative error" : "‖grad_output‖"}
          acrossTitle="input to output, log scale"
          legend={
            <>
              <Key mark="here">selected</Key>
              {depth.some(({ number }) => !Number.isFinite(number)) && (
                <Key mark="bad">not finite</Key>
              )}
            </>
          }
        >
          <svg
            class="tl-bars"
            role="slider"
            tabindex={0}
            aria-label={title}
            aria-valuemin={0}
            aria-valuemax={depth.length - 1}
            aria-valuenow={Math.max(current, 0)}
            aria-valuetext={depth[Math.max(current, 0)]?.label}
            viewBox={`0 0 ${depth.length} 1`}
            preserveAspectRatio="none"
            onKeyDown={onKeyDown}
            onPointerLeave={() => setHovered(undefined)}
          >
            {depth.map(({ label, number }, at) => {
              const isBad = !Number.isFinite(number);
              const height = isBad ? 1 : number > 0 ? Math.max(scale.position(number), 0.02) : 0;
              return (
                <g
                  class={isBad ? "tl-bad" : isSelected[at] ? "tl-here" : ""}
                  data-depth={label}
                  onClick={() => choose(at)}
                  onPointerEnter={() => setHovered(at)}
                >
                  <rect class="tl-hit" x={at} width={1} height={1} />
                  <rect x={at + 0.08} y={1 - height} width={0.84} height={height} />
                </g>
              );
            })}
          </svg>
        </Plot>
      ) : (
        <p class="tl-quiet">
          {diff
            ? "No values could be compared."
            : "There are no gradients. Call backward() on a loss, or t.backward() for a trial pass."}
        </p>
      )}
    </section>
  );
}
