/** The search box. Where the document is a summary, the kernel searches the rest. */
import { useEffect, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { search } from "../../graph/search";
import { useStore } from "../../state/context";
import { scrollTo } from "../scrolling";

const PAUSE_MS = 250;
const PAGE = 100; // Hits that are added to the list as it scrolls.

export function Search() {
  const store = useStore();
  const { doc } = store.state;
  const [query, setQuery] = useState("");
  const [isOpen, setOpen] = useState(false);
  const [active, setActive] = useState(0);
  const [mostListed, setMostListed] = useState(PAGE);
  const listbox = useRef<HTMLDivElement>(null);
  // How many records of the whole run match, as the kernel last said.
  const [counted, setCounted] = useState<{ text: string; count: number }>();
  const list = useMemo(() => `tl-hits-${Math.random().toString(36).slice(2)}`, []);
  const hits = useMemo(() => search(doc, query), [doc, query]);
  const needsKernel = (text: string) =>
    !doc.complete && store.kernel?.isLive && text.trim() && counted?.text !== text;

  async function askKernel(text: string) {
    const reply = await store.ask({ type: "search", text });
    if (!reply) return;
    store.add(reply.tables);
    setCounted({ text, count: reply.count });
  }

  useEffect(() => {
    if (!needsKernel(query)) return;
    const pause = setTimeout(() => void askKernel(query), PAUSE_MS);
    return () => clearTimeout(pause);
  }, [query, counted]);

  async function choose(at: number, input: HTMLInputElement | null) {
    const text = input?.value ?? query;
    if (at === 0 && needsKernel(text)) await askKernel(text);
    const hit = search(store.state.doc, text)[at];
    if (!hit) return;
    store.show(hit.id, { pane: "graph" });
    setOpen(false);
    // The stepping keys would type into the box.
    if (input?.value === text)
      input.closest<HTMLElement>(".tl-explorer")?.focus({ preventScroll: true });
  }

  function onKeyDown(event: KeyboardEvent & { currentTarget: HTMLInputElement }) {
    const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (by) setActive((active + by + hits.length) % hits.length || 0);
    else if (event.key === "Enter") void choose(active, event.currentTarget);
    if (by || event.key === "Escape") setOpen(Boolean(by));
    if (by || event.key === "Enter") event.preventDefault();
  }

  function tally(): string {
    const matches = (count: number) =>
      count ? `${count.toLocaleString("en")} ${count === 1 ? "match" : "matches"}` : "No match";
    if (needsKernel(query)) return "Searching…";
    if (doc.complete) return matches(hits.length);
    if (counted?.text !== query)
      return `${matches(hits.length)} in the saved summary, which is only a part of the trace`;
    return counted.count > hits.length
      ? `${matches(counted.count)}, of which ${hits.length.toLocaleString("en")} are listed`
      : matches(hits.length);
  }

  const isShown = isOpen && Boolean(query.trim());
  useLayoutEffect(
    () => scrollTo(listbox.current, listbox.current?.children[active]),
    [active, query, isShown],
  );
  return (
    <div class="tl-search">
      <input
        type="search"
        role="combobox"
        aria-label="Search by name, class, op, shape or source"
        aria-expanded={isShown}
        aria-controls={list}
        aria-activedescendant={isShown && hits[active] ? `${list}-${active}` : undefined}
        placeholder="Search"
        value={query}
        onInput={({ currentTarget }) => {
          setQuery(currentTarget.value);
          setActive(0);
          setMostListed(PAGE);
          setOpen(true);
        }}
        onKeyDown={onKeyDown}
        onBlur={() => setOpen(false)}
      />
      <div
        ref={listbox}
        id={list}
        role="listbox"
        aria-label="Matches"
        hidden={!isShown}
        tabIndex={-1}
        onMouseDown={(event) => event.preventDefault()}
        onScroll={({ currentTarget: { scrollTop, scrollHeight, clientHeight } }) =>
          scrollTop + 2 * clientHeight > scrollHeight && setMostListed(mostListed + PAGE)
        }
      >
        {hits.slice(0, Math.max(mostListed, active + 1)).map((hit, at) => (
          <div
            id={`${list}-${at}`}
            role="option"
            aria-selected={at === active}
            onClick={({ currentTarget }) =>
              choose(at, currentTarget.closest(".tl-search")?.querySelector("input") ?? null)
            }
          >
            <b>{hit.name}</b> <span class="tl-quiet">{hit.detail}</span>{" "}
            <span class="tl-quiet tl-where">{hit.where}</span>
          </div>
        ))}
        <div class="tl-quiet" role="option" aria-disabled="true" aria-selected="false" data-tally>
          {tally()}
        </div>
      </div>
    </div>
  );
}
