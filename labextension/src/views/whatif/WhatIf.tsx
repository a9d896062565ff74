/** The form that chooses an edit of one value, and runs the code again with it. */
import { useEffect, useState } from "preact/hooks";
import type { EditRow, PatchSource } from "../../document/schema";
import { useStore } from "../../state/context";

export interface Region {
  name: string;
  starts: number[];
  counts: number[];
}

const KINDS: Record<EditRow["kind"], string> = {
  zero: "zero",
  mean: "its mean",
  scale: "scale by",
  noise: "add noise of",
  patch: "patch from",
};
const WHOLE: Region = { name: "the whole tensor", starts: [], counts: [] };

export function WhatIfButton({ isOpen, onClick }: { isOpen: boolean; onClick(): void }) {
  const store = useStore();
  if (!store.state.doc.can_rerun || !store.kernel?.isLive) return null;
  return (
    <button class="tl-link tl-unfold" aria-expanded={isOpen} onClick={onClick}>
      What if…
    </button>
  );
}

/** `regions` are the parts of the tensor that can be edited by themselves. */
export function WhatIf({ value, regions = [] }: { value: number; regions?: Region[] }) {
  const store = useStore();
  const [kind, setKind] = useState<EditRow["kind"]>("zero");
  const [amounts, setAmounts] = useState({ scale: 2, noise: 1 });
  const [regionName, setRegion] = useState<string>();
  const [sources, setSources] = useState<PatchSource[]>();
  const [source, setSource] = useState<number>();
  const [isRunning, setRunning] = useState(false);
  const choices = [...regions, WHOLE];
  const region = choices.find(({ name }) => name === regionName) ?? choices[0] ?? WHOLE;
  const hasAmount = kind === "scale" || kind === "noise";
  useEffect(() => {
    if (kind !== "patch") return;
    void store.ask({ type: "patch-sources", value }).then((reply) => setSources(reply?.sources));
  }, [kind, value]);

  async function run(event: Event) {
    event.preventDefault();
    setRunning(true);
    await store.rerun({
      value,
      kind,
      amount: hasAmount ? amounts[kind] : 1,
      source: source ?? sources?.[0]?.number ?? 0,
      starts: region.starts,
      counts: region.counts,
    });
    setRunning(false);
  }

  return (
    <form class="tl-controls tl-wrap tl-what-if" data-panel="what-if" onSubmit={run}>
      <select
        aria-label="Edit"
        value={kind}
        onChange={({ currentTarget }) => setKind(currentTarget.value as EditRow["kind"])}
      >
        {Object.entries(KINDS).map(([key, label]) => (
          <option value={key}>{label}</option>
        ))}
      </select>
      {hasAmount && (
        <label>
          <input
            type="number"
            step="any"
            required
            aria-label="Amount"
            value={amounts[kind]}
            onChange={({ currentTarget }) =>
              setAmounts({ ...amounts, [kind]: currentTarget.valueAsNumber })
            }
          />
          {kind === "noise" && " std"}
        </label>
      )}
      {kind === "patch" && Boolean(sources?.length) && (
        <select
          aria-label="Trace to patch from"
          onChange={({ currentTarget }) => setSource(Number(currentTarget.value))}
        >
          {sources?.map(({ number, title }) => (
            <option value={number}>{title}</option>
          ))}
        </select>
      )}
      {kind === "patch" && sources?.length === 0 && <i>No other live trace has this tensor.</i>}
      {regions.length > 0 && (
        <select
          aria-label="Part to edit"
          value={region.name}
          onChange={({ currentTarget }) => setRegion(currentTarget.value)}
        >
          {choices.map(({ name }) => (
            <option>{name}</option>
          ))}
        </select>
      )}
      <button type="submit" disabled={isRunning || (kind === "patch" && !sources?.length)}>
        {isRunning ? "Running…" : "Run again"}
      </button>
    </form>
  );
}
