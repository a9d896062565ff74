/** The forward pass and then the backward pass, in their real order. */
import { useEffect, useState } from "preact/hooks";
import { lengthOf, type Move } from "../graph/stepping";
import { nameOf } from "../graph/tree";
import { useStore } from "./state";

const PLAY_MS = 600;
const BUTTONS: [Move, 1 | -1, string, string][] = [
  ["out", -1, "⇤", "Step back out (Shift+R)"],
  ["over", -1, "«", "Step back over (Shift+N)"],
  ["into", -1, "‹", "Step back into (Shift+S)"],
  ["into", 1, "›", "Step into (S)"],
  ["over", 1, "»", "Step over (N)"],
  ["out", 1, "⇥", "Step out (R)"],
];

export function Timeline() {
  const store = useStore();
  const { doc, step } = store.state;
  const { ops, steps } = doc.totals;
  const [isPlaying, setPlaying] = useState(false);
  useEffect(() => {
    if (!isPlaying) return;
    let timer: number | undefined = setTimeout(async function advance() {
      const hasMoved = await store.move("into", 1);
      if (!hasMoved) setPlaying(false);
      else if (timer !== undefined) timer = setTimeout(advance, PLAY_MS);
    });
    return () => {
      clearTimeout(timer);
      timer = undefined;
    };
  }, [isPlaying]);

  const moment = Math.min(store.moment, lengthOf(doc) - 1);
  const position =
    step !== undefined
      ? `backward ${step + 1} of ${steps}: ${doc.steps[step]?.node ?? ""}`
      : store.node
        ? `forward ${Math.min(moment + 1, ops)} of ${ops}: ${nameOf(doc, store.node)}`
        : `${ops} forward, then ${steps} backward`;
  const button = ([move, direction, sign, label]: (typeof BUTTONS)[number]) => (
    <button aria-label={label} title={label} onClick={() => store.move(move, direction)}>
      {sign}
    </button>
  );
  return (
    <div class="tl-timeline" data-panel="timeline" role="group" aria-label="Timeline">
      <div class="tl-controls">
        {BUTTONS.slice(0, 3).map(button)}
        <button class="tl-play" onClick={() => setPlaying(!isPlaying)}>
          {isPlaying ? "Pause" : "Play"}
        </button>
        {BUTTONS.slice(3).map(button)}
        <span class="tl-quiet" aria-live={isPlaying ? "off" : "polite"} data-position>
          {position}
        </span>
      </div>
      <input
        type="range"
        aria-label="Moment in the run"
        aria-valuetext={position}
        min={0}
        max={Math.max(lengthOf(doc) - 1, 0)}
        value={moment}
        disabled={!ops}
        onInput={({ currentTarget }) => store.goTo(currentTarget.valueAsNumber)}
      />
      <div class="tl-phases">
        <span style={{ flexGrow: ops }}>forward</span>
        {steps > 0 && <span style={{ flexGrow: steps }}>backward</span>}
      </div>
    </div>
  );
}
