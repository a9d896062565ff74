/** The axes, ticks and legend around a drawing that stretches to fill them. */
import type { ComponentChildren } from "preact";
import type { Scale, Tick } from "./scale";

export const heat = (position: number) =>
  `color-mix(in srgb, var(--tl-heat) ${Math.round(6 + 56 * position)}%, var(--tl-bg))`;

interface Props {
  /** The ticks of the vertical axis count from the bottom. */
  up: Tick[];
  across: Tick[];
  upTitle: ComponentChildren;
  acrossTitle: string;
  legend: ComponentChildren;
  children: ComponentChildren;
}

export function Plot({ up, across, upTitle, acrossTitle, legend, children }: Props) {
  const longest = Math.max(...up.map(({ label }) => label.length), 2);
  return (
    <div class="tl-plot">
      <div class="tl-axis-title">{upTitle}</div>
      <div class="tl-axis-up" style={{ width: `${Math.min(longest, 16) + 1.5}ch` }}>
        {up.map(({ at, label }) => (
          <span data-tick title={label} style={{ bottom: `${100 * at}%` }}>
            {label}
          </span>
        ))}
      </div>
      <div class="tl-plot-area">{children}</div>
      <div class="tl-axis-across">
        {across.map(({ at, label }) => (
          <span
            data-tick
            title={label}
            style={{ "--at": `${100 * at}%`, maxWidth: `${92 / across.length}%` }}
          >
            <span>{label}</span>
          </span>
        ))}
      </div>
      <div class="tl-plot-legend">
        <span>{acrossTitle} →</span>
        {legend}
      </div>
    </div>
  );
}

/** One entry of a legend: a sample of the mark, and what it means. */
export function Key({ mark, children }: { mark: string; children: ComponentChildren }) {
  return (
    <span>
      <span class={`tl-key tl-key-${mark}`} aria-hidden="true" /> {children}
    </span>
  );
}

/** The legend of a colour scale. */
export function Ramp({ scale, format }: { scale: Scale; format(number: number): string }) {
  return (
    <span class="tl-ramp-legend">
      <b>{format(scale.low)}</b>
      <span class="tl-ramp" />
      <b>{format(scale.high)}</b>
      {scale.isLog && <span class="tl-quiet">log scale</span>}
    </span>
  );
}
