/** A training run: its verdict, the course of its numbers, and any sampled step's graph. */
import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Options } from "../../contract";
import type { Doc, WatchDoc } from "../../document/document";
import { unpack } from "../../document/packing";
import { parseTrace } from "../../document/parse";
import { plural } from "../../format";
import { Kernel } from "../../kernel/kernel";
import { WAITING } from "../../state/store";
import { Explorer } from "../Explorer";
import { countAlarms } from "../verdict/Findings";
import { Curves } from "./Curves";
import { Modules } from "./Modules";
import { WatchFindings } from "./WatchFindings";

const NEEDS_KERNEL =
  "A step's graph needs the kernel. Run the cell again, or load a saved history.";

export function Watch({ doc, channel, host }: { doc: WatchDoc } & Omit<Options, "payload">) {
  const [opened, setOpened] = useState<{ step: number; graph: Doc }>();
  const [message, setMessage] = useState("");
  const kernel = useMemo(() => channel && new Kernel(channel, opened?.step), [channel, opened]);
  const clicks = useRef(0);
  const below = useRef<HTMLDivElement>(null);
  useEffect(() => void below.current?.scrollIntoView({ block: "nearest" }), [opened]);
  const savedFailure = doc.failure ?? doc.failure_payload;
  const failure = doc.failure_step;
  const traced = savedFailure && failure !== null ? [failure, ...doc.graph_steps] : doc.graph_steps;

  async function graphOf(step: number): Promise<unknown> {
    const saved = (step === failure && savedFailure) || doc.graphs[step];
    if (saved) return typeof saved === "string" ? unpack(saved) : saved;
    if (!channel) throw new Error(NEEDS_KERNEL);
    setMessage(WAITING);
    const { row } = await new Kernel(channel, step).request({ type: "graph" });
    return unpack(row.payload);
  }

  async function open(wanted: number, steps = traced) {
    const turn = ++clicks.current;
    const step = steps.toSorted((a, b) => Math.abs(a - wanted) - Math.abs(b - wanted))[0] ?? wanted;
    try {
      const graph = parseTrace(await graphOf(step));
      // A saved graph opens at once, and so can overtake one that the kernel was asked for.
      if (turn !== clicks.current) return;
      setOpened({ step, graph });
      setMessage(step === wanted ? "" : `The nearest step that kept its graph is ${step}.`);
    } catch (error) {
      if (turn === clicks.current) setMessage((error as Error).message);
    }
  }

  return (
    <>
      <div class="tl-watch" data-panel="watch">
        <div class="tl-toolbar">
          <div class="tl-heading">
            <code>watch</code>
            <Outcome doc={doc} />
            {/* VS Code does not let an output scroll the notebook. */}
            {opened && <span class="tl-quiet">Step {opened.step} is open below.</span>}
          </div>
          {failure !== null && (savedFailure || (!doc.course && channel)) && (
            <button onClick={() => open(failure, [failure])}>
              Open the failing step, {failure}
            </button>
          )}
        </div>
        {doc.course && <WatchFindings course={doc.course} onOpen={open} />}
        {doc.course && <Curves course={doc.course} failure={failure} onOpen={open} />}
        <Modules doc={doc} onOpen={open} />
        <p role="status" class="tl-quiet">
          {message ||
            (traced.length > 0 && "A click on a plot or a finding opens that step's graph.")}
        </p>
      </div>
      {opened && (
        <div ref={below} class="tl-opened-step">
          <Explorer key={opened.step} source={opened.graph} kernel={kernel} host={host} />
        </div>
      )}
    </>
  );
}

/** An older output has no course, and so no verdict. */
function Outcome({ doc: { course } }: { doc: WatchDoc }) {
  if (!course) return null;
  const alarms = countAlarms(course.findings.map(({ finding }) => finding));
  const steps = plural(course.step_count, "step");
  if (alarms) return <b data-outcome>{`${alarms} in ${steps}`}</b>;
  return course.step_count ? (
    <b data-outcome>{`Nothing found in ${steps}`}</b>
  ) : (
    <span class="tl-quiet">No training step yet</span>
  );
}
