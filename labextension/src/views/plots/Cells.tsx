import { heat } from "./Plot";
import type { Scale } from "./scale";

/** A heatmap's cells. One path for each shade, since a cell each would be thousands of elements. */
export function Cells({ rows, scale }: { rows: (number | null)[][]; scale: Scale }) {
  const shades = new Map<string, string>();
  rows.forEach((numbers, row) =>
    numbers.forEach((number, column) => {
      if (number === null) return;
      const fill = Number.isFinite(number) ? heat(scale.position(number)) : "var(--tl-text)";
      shades.set(fill, `${shades.get(fill) ?? ""}M${column} ${row}h1v1h-1z`);
    }),
  );
  return (
    <g>
      {[...shades].map(([fill, d]) => (
        <path style={{ fill, stroke: "none" }} d={d} />
      ))}
    </g>
  );
}
