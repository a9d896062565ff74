/** A watch's findings: a line for each, and the chosen one in full. A line opens its first step. */
import { useState } from "preact/hooks";
import type { Course } from "../../document/document";
import { rangeOf, shortName, textOf } from "../../document/ranges";
import { clip } from "../../format";
import { Excerpt } from "../source/Excerpt";
import { Example } from "../verdict/Example";
import { Sign } from "../verdict/Findings";

type Row = Course["findings"][number];

interface Props {
  course: Course;
  onOpen(step: number): void;
}

/** The list changes while the loop runs, so a finding is known by what it says and where. */
const keyOf = ({ finding, step }: Row) => `${finding.kind} ${finding.module} ${step}`;

export function WatchFindings({ course, onOpen }: Props) {
  const [chosen, setChosen] = useState<string | null>();
  const first = course.findings.find(({ finding }) => finding.severity !== "note");
  const shown = chosen === undefined ? first : course.findings.find((r) => keyOf(r) === chosen);
  return (
    <div data-panel="watch-findings" role="group" aria-label="Findings of the run">
      {course.findings.map((row) => {
        const { kind, severity, headline } = row.finding;
        return (
          <>
            <div class={`tl-watch-row tl-${severity}`}>
              <button
                class="tl-finding"
                data-watch-finding={kind}
                onClick={() => {
                  setChosen(keyOf(row));
                  onOpen(row.step);
                }}
              >
                <b>
                  <Sign severity={severity} /> {kind}
                </b>{" "}
                <span>
                  {severity === "error" || kind === "spike" ? "At" : "From"} step {row.step}:{" "}
                  {headline}
                </span>
              </button>
              <button
                class="tl-link"
                aria-expanded={row === shown}
                onClick={() => setChosen(row === shown ? null : keyOf(row))}
              >
                Details
              </button>
            </div>
            {row === shown && <Card row={row} course={course} onOpen={onOpen} />}
          </>
        );
      })}
    </div>
  );
}

function Card({ row: { finding, traced_step }, course, onOpen }: Props & { row: Row }) {
  const range = rangeOf(course, finding.site);
  return (
    <section class={`tl-watch-card tl-${finding.severity}`}>
      {range && (
        <div>
          <p class="tl-quiet">{shortName(range)}</p>
          <Excerpt range={range} />
        </div>
      )}
      <div>
        {finding.evidence && <p>{finding.evidence}</p>}
        {finding.places.map(({ site, label }) => {
          const place = rangeOf(course, site);
          return (
            place && (
              <p>
                {shortName(place)} <code>{clip(textOf(place), 40)}</code> {label}
              </p>
            )
          );
        })}
        {finding.fix && (
          <p>
            <b>Fix:</b> {finding.fix}
          </p>
        )}
        {traced_step !== null && (
          <button class="tl-link" onClick={() => onOpen(traced_step)}>
            Show it in the graph of step {traced_step}
          </button>
        )}
        <Example kind={finding.kind} />
      </div>
    </section>
  );
}
