/** The loss and the learning rate over the steps. */
import { useState } from "preact/hooks";
import type { Course } from "../../document/document";
import { formatNumber, plural } from "../../format";
import { Line } from "../plots/Line";
import { Key, Plot } from "../plots/Plot";
import { UNIT, fittingScale, rounded, scaleOf, ticksOf } from "../plots/scale";

interface Props {
  course: Course;
  failure: number | null;
  onOpen(step: number): void;
}

const TITLES = { loss: "loss", learning_rate: "learning rate" };
type Field = keyof typeof TITLES;

export function Curves(props: Props) {
  const fields = (["loss", "learning_rate"] as const).filter((field) =>
    props.course.curve.some((point) => point[field] !== null),
  );
  if (!fields.length) return null;
  return (
    <div class="tl-charts tl-curves">
      {fields.map((field) => (
        <Curve {...props} field={field} />
      ))}
    </div>
  );
}

function Curve({ course, failure, onOpen, field }: Props & { field: Field }) {
  const [cursor, setCursor] = useState<number>();
  const { curve, curve_every } = course;
  const last = Math.max(course.step_count - 1, failure ?? 0, 1);
  const steps = scaleOf([0, last], false) ?? UNIT;
  const scale = rounded(fittingScale(curve.map((point) => point[field])) ?? UNIT);
  const bad = curve.filter((point) => point[field] !== null && !Number.isFinite(point[field]));
  const at = Math.min(cursor ?? Infinity, curve.length - 1);
  const here = curve[at];

  function pointAt(event: MouseEvent): number {
    const { left, width } = (event.currentTarget as Element).getBoundingClientRect();
    const distances = curve.map(({ step }) =>
      Math.abs(step - ((event.clientX - left) / width) * last),
    );
    const nearest = distances.indexOf(Math.min(...distances));
    setCursor(nearest);
    return curve[nearest]?.step ?? 0;
  }

  function onKeyDown(event: KeyboardEvent) {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (by) setCursor(Math.max(at + by, 0));
    else if (event.key === "Enter") onOpen(here?.step ?? 0);
    else return;
    event.preventDefault();
  }

  return (
    <Plot
      up={ticksOf(scale, 4)}
      across={ticksOf(steps, Math.min(last + 1, 7))}
      upTitle={
        <>
          <b>{TITLES[field]}</b>
          {scale.isLog && ", log scale"}
          {curve_every > 1 && `, every ${plural(curve_every, "step")}`}
          <code class="tl-at-end" data-curve-readout={field}>
            at step {here?.step}: {formatNumber(here?.[field])}
          </code>
        </>
      }
      acrossTitle="step"
      legend={
        <>
          {failure !== null && <Key mark="failure">step {failure} failed</Key>}
          {bad.length > 0 && <Key mark="bad">NaN or inf</Key>}
        </>
      }
    >
      <svg
        data-chart={field}
        tabindex={0}
        role="button"
        aria-label={`The ${TITLES[field]}. Arrows move, and Enter opens the step.`}
        viewBox={`0 0 ${last} 1`}
        preserveAspectRatio="none"
        onPointerMove={pointAt}
        onPointerLeave={() => setCursor(undefined)}
        onClick={(event) => onOpen(pointAt(event))}
        onKeyDown={onKeyDown}
      >
        {cursor !== undefined && <path class="tl-rule-line" d={`M${here?.step} 0V1`} />}
        {failure !== null && <path class="tl-failure-line" data-failure d={`M${failure} 0V1`} />}
        <Line
          points={curve.map(({ step, [field]: number }) => ({
            x: step,
            y: Number.isFinite(number) ? scale.position(number ?? 0) : undefined,
          }))}
        />
        <path class="tl-dots tl-bad" d={bad.map(({ step }) => `M${step} 0h0`).join("")} />
      </svg>
    </Plot>
  );
}
