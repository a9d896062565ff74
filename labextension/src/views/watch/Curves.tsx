/** The loss, the gradient's norm and the learning rate over the steps. */
import { useState } from "preact/hooks";
import type { Course } from "../../document/document";
import { formatNumber, plural } from "../../format";
import { Line } from "../plots/Line";
import { Key, Plot } from "../plots/Plot";
import { UNIT, fittingScale, rounded, scaleOf, ticksOf } from "../plots/scale";
import { isBad, stepToOpen } from "./bands";

interface Props {
  course: Course;
  failure: number | null;
  onOpen(step: number): void;
}

const TITLES = { loss: "loss", gradient: "gradient norm", learning_rate: "learning rate" };
type Field = keyof typeof TITLES;
type Numbers = { step: number } & Record<Field, number | null>;
/** A spike or a lone NaN is one step wide, so a pointer within this many pixels counts as on it. */
const REACH = 6;

export function Curves(props: Props) {
  const { course } = props;
  const curve = course.curve.map((point, at) => ({
    ...point,
    gradient: course.gradient_norms[at] ?? null,
  }));
  const fields = (["loss", "gradient", "learning_rate"] as const).filter((field) =>
    curve.some((point) => point[field] !== null),
  );
  if (!fields.length) return null;
  return (
    <div class="tl-charts tl-curves">
      {fields.map((field) => (
        <Curve {...props} curve={curve} field={field} />
      ))}
    </div>
  );
}

function Curve(props: Props & { curve: Numbers[]; field: Field }) {
  const { course, failure, onOpen, curve, field } = props;
  const [cursor, setCursor] = useState<number>();
  const every = `every ${plural(course.curve_every, "step")}`;
  const interval = field === "learning_rate" ? every : `extremes of ${every}`;
  const spikeSteps = new Set(field === "learning_rate" ? [] : course.spikes.map((s) => s.step));
  const spikes = curve.filter(({ step }) => spikeSteps.has(step));
  const last = Math.max(course.step_count - 1, failure ?? 0, 1);
  const steps = scaleOf([0, last], false) ?? UNIT;
  const scale = rounded(fittingScale(curve.map((point) => point[field])) ?? UNIT);
  const bad = curve.filter((point) => isBad(point[field]));
  const at = Math.min(cursor ?? Infinity, curve.length - 1);
  const here = curve[at];

  const stepAt = (place: number) =>
    stepToOpen(
      curve.map(({ step }) => step),
      curve.map((point) => point[field]),
      place,
      failure,
    );

  function pointAt(event: MouseEvent): number {
    const { left, width } = (event.currentTarget as Element).getBoundingClientRect();
    const distances = curve.map(({ step, [field]: number }) => {
      const pixels = Math.abs(left + (step / last) * width - event.clientX);
      const isOnMark = (spikeSteps.has(step) || isBad(number)) && pixels <= REACH;
      return isOnMark ? pixels - REACH - 1 : pixels;
    });
    const nearest = distances.indexOf(Math.min(...distances));
    setCursor(nearest);
    return stepAt(nearest);
  }

  function onKeyDown(event: KeyboardEvent) {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (by) setCursor(Math.max(at + by, 0));
    else if (event.key === "Enter") onOpen(stepAt(at));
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
          <code class="tl-at-end" data-curve-readout={field}>
            at step {here?.step}: {formatNumber(here?.[field])}
          </code>
        </>
      }
      acrossTitle="step"
      legend={
        <>
          {course.curve_every > 1 && <span>{interval}</span>}
          {failure !== null && <Key mark="failure">step {failure} failed</Key>}
          {spikes.length > 0 && <Key mark="spike">spike</Key>}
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
        {spikes.map(({ step, [field]: number }) => (
          <path
            class="tl-spike"
            data-spike={step}
            d={`M${step} ${1 - scale.position(number ?? 0)}h0`}
          />
        ))}
        <path class="tl-dots tl-bad" d={bad.map(({ step }) => `M${step} 0h0`).join("")} />
      </svg>
    </Plot>
  );
}
