/** The form that chooses an edit of one value, and runs the code again with it. */
import { useEffect, useState } from "preact/hooks";
import type { EditRow, OffersReply, SubjectRow } from "../../document/schema";
import { useStore } from "../../state/context";
import { WHOLE, type Region } from "./regions";

const KINDS: Record<EditRow["kind"], string> = {
  zero: "zero",
  mean: "its mean",
  scale: "scale by",
  noise: "add noise of",
  patch: "patch from",
};

export function WhatIfButton({ isOpen, onClick }: { isOpen: boolean; onClick(): void }) {
  const store = useStore();
  if (!store.state.doc.can_rerun || !store.kernel?.isLive) return null;
  return (
    <button class="tl-link tl-unfold" aria-expanded={isOpen} onClick={onClick}>
      What if…
    </button>
  );
}

interface Props {
  subject: SubjectRow;
  /** The parts of the tensor to choose from. With none, a cell must be clicked first. */
  regions?: Region[];
}

/** It offers only the edits that the kernel says it can make. */
export function WhatIf(props: Props) {
  const store = useStore();
  const [offers, setOffers] = useState<OffersReply>();
  useEffect(() => {
    let isCurrent = true;
    void store
      .ask({ type: "offers", subject: props.subject })
      .then((reply) => isCurrent && setOffers(reply));
    return () => void (isCurrent = false);
  }, [JSON.stringify(props.subject)]);
  if (offers?.kinds.length) return <Form {...props} offers={offers} />;
  return (
    <p class="tl-quiet tl-what-if" data-panel="what-if">
      {offers?.reason}
    </p>
  );
}

function Form({ subject, regions, offers: { kinds, sources } }: Props & { offers: OffersReply }) {
  const store = useStore();
  const [chosen, setKind] = useState<EditRow["kind"]>();
  const [amounts, setAmounts] = useState({ scale: "2", noise: "1" });
  const [regionName, setRegion] = useState<string>();
  const [source, setSource] = useState<number>();
  const [isRunning, setRunning] = useState(false);
  const kind = kinds.find((each) => each === chosen) ?? kinds[0] ?? "zero";
  const region = regions ? (regions.find(({ name }) => name === regionName) ?? regions[0]) : WHOLE;
  const hasAmount = kind === "scale" || kind === "noise";

  async function run(event: Event) {
    event.preventDefault();
    if (!region) return;
    setRunning(true);
    await store.rerun({
      subject,
      kind,
      amount: hasAmount ? Number(amounts[kind]) : 1,
      source: source ?? sources[0]?.number ?? 0,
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
        {kinds.map((each) => (
          <option value={each}>{KINDS[each]}</option>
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
            onInput={({ currentTarget }) => setAmounts({ ...amounts, [kind]: currentTarget.value })}
          />
          {kind === "noise" && " std"}
        </label>
      )}
      {kind === "patch" && (
        <select
          aria-label="Trace to patch from"
          onChange={({ currentTarget }) => setSource(Number(currentTarget.value))}
        >
          {sources.map(({ number, title }) => (
            <option value={number}>{title}</option>
          ))}
        </select>
      )}
      {regions && (
        <select
          class="tl-region"
          aria-label="Part to edit"
          title="Click a cell for its head, row or column"
          value={region?.name}
          onChange={({ currentTarget }) => setRegion(currentTarget.value)}
        >
          {regions.map(({ name }) => (
            <option>{name}</option>
          ))}
          {!region && <option>click a cell of a head</option>}
        </select>
      )}
      <button type="submit" disabled={isRunning || !region}>
        {isRunning ? "Running…" : "Run again"}
      </button>
    </form>
  );
}
