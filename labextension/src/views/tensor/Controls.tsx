/** The controls that choose a window: the axes along its sides, and its place along the others. */
import { FORMS, type Axis } from "../../document/axes";
import { assign, type Axes, type Box } from "./slices";

export const nameOfAxis = ({ name, role }: Axis, dim: number) => name ?? role ?? `dim ${dim}`;

interface SidesProps {
  dims: Axis[];
  axes: Axes;
  onChange(axes: Axes): void;
}

export function Sides({ dims, axes, onChange }: SidesProps) {
  const roles = (["rows", "columns", "panels"] as const).slice(0, dims.length);
  if (dims.length < 2) return null;
  return (
    <>
      {roles.map((role) => (
        <label>
          {role === "panels" ? "side by side" : role}{" "}
          <select
            value={axes[role] ?? ""}
            onChange={({ currentTarget: { value } }) =>
              onChange(assign(axes, role, value ? Number(value) : undefined))
            }
          >
            <option value="">none</option>
            {dims.map((axis, dim) => (
              <option value={dim}>
                {axis.short ? `${dim}: ${FORMS.long(axis)}` : `dim ${dim} (${axis.size ?? 0})`}
              </option>
            ))}
          </select>
        </label>
      ))}
    </>
  );
}

interface SlidersProps extends Box {
  dims: Axis[];
  onChange(starts: number[]): void;
}

export function Sliders({ dims, starts, counts, onChange }: SlidersProps) {
  return (
    <>
      {dims.map((axis, dim) => {
        const [start = 0, count = 1, size] = [starts[dim], counts[dim], axis.size ?? 0];
        return (
          size > count && (
            <label title={`dim ${dim}: ${axis.role ?? "no known role"}`}>
              {nameOfAxis(axis, dim)}{" "}
              <input
                type="range"
                min={0}
                max={size - count}
                value={start}
                onInput={({ currentTarget }) =>
                  onChange(starts.with(dim, currentTarget.valueAsNumber))
                }
              />{" "}
              <code>{count > 1 ? `${start}:${start + count}` : start}</code>
            </label>
          )
        );
      })}
    </>
  );
}
