/** The line above an edited run: what was edited, its code, and the way back. */
import { useEffect, useRef, useState } from "preact/hooks";
import type { Scenario, Store } from "../../state/store";
import { copy } from "../clipboard";

/** `store` is that of the original trace. */
export function Banner({ store, scenario }: { store: Store; scenario: Scenario }) {
  const [code, setCode] = useState<{ text: string; outcome: string }>();
  const back = useRef<HTMLButtonElement>(null);
  useEffect(() => back.current?.focus({ preventScroll: true }), []);

  async function copyCode() {
    const reply = await store.ask({ type: "edit-code", edit: scenario.edit });
    const text = reply?.text ?? store.state.notice ?? "";
    setCode({ text, outcome: reply ? await copy(text) : "" });
  }

  return (
    <div class="tl-banner" data-panel="scenario">
      <div class="tl-controls">
        <b>What if</b>
        <span class="tl-quiet">{scenario.description}</span>
        <span role="status">{code?.outcome}</span>
        <button onClick={copyCode}>Copy as code</button>
        <button ref={back} onClick={() => store.set({ scenario: undefined })}>
          Back to the trace
        </button>
      </div>
      {code && <pre>{code.text}</pre>}
    </div>
  );
}
