/** A few lines of source with one expression marked. Long lines wrap, so each shows its start. */
import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { toCharacters, toUnits, type Range } from "../../document/ranges";
import { targetAt } from "../../graph/sources";
import { useStoreIfAny } from "../../state/context";
import { selectionAround } from "../root";

const CONTEXT = 1;
const MOST_LINES = 200;

export function Excerpt({ range }: { range: Range }) {
  const store = useStoreIfAny();
  const element = useRef<HTMLPreElement>(null);
  const { file, line, col, endLine, endCol } = range;
  const last = Math.min(endLine, line + MOST_LINES);
  const numbers = Array.from(
    { length: Math.max(last - line, 0) + 2 * CONTEXT + 1 },
    (_, at) => line - CONTEXT + at,
  ).filter((number) => file.lines[number] !== undefined);
  const textAt = (number: number) => file.lines[number] ?? "";
  const indents = numbers.map((number) => textAt(number).search(/\S/)).filter((at) => at >= 0);
  const indent = Math.min(...indents, col);

  // The marked text must be the exact expression. So line numbers are no text, and the indentation
  // that all lines share stays in the text, without width.
  const parts: Record<"before" | "marked" | "after", ComponentChildren[]> = {
    before: [],
    marked: [],
    after: [],
  };
  for (const number of numbers) {
    const text = textAt(number);
    const opening = number <= line ? parts.before : number <= last ? parts.marked : parts.after;
    const start = number === line ? toUnits(text, col) : indent;
    const end = number === endLine ? toUnits(text, endCol) : text.length;
    opening.push(
      number === numbers[0] ? "" : "\n",
      <span class="tl-line-number" aria-hidden="true" data-number={number} />,
      <span class="tl-indent">{text.slice(0, indent)}</span>,
      text.slice(indent, start),
    );
    (number === line ? parts.marked : opening).push(text.slice(start, end));
    if (number === endLine) parts.after.push(text.slice(end));
  }

  useLayoutEffect(() => {
    const [pre, mark] = [element.current, element.current?.querySelector("mark")];
    if (pre && mark) pre.scrollTop = mark.offsetTop - pre.clientHeight / 2;
  }, [file, line, col]);

  function selectUnderCursor() {
    const code = element.current?.querySelector("code");
    if (!store) return;
    const selection = code && selectionAround(code);
    if (!selection?.isCollapsed || !selection.anchorNode || !code?.contains(selection.anchorNode))
      return;
    const upTo = document.createRange();
    upTo.setStart(code, 0);
    upTo.setEnd(selection.anchorNode, selection.anchorOffset);
    const before = upTo.toString().split("\n");
    const number = numbers[before.length - 1] ?? line;
    const column = toCharacters(textAt(number), before.at(-1)?.length ?? 0);
    const target = targetAt(store.state.doc, file, number, column, store.node?.ops.start);
    if (target) void store.reveal(target);
  }

  const digits = String(numbers.at(-1) ?? 0).length;
  return (
    <pre
      ref={element}
      class="tl-code"
      style={{ "--digits": digits }}
      tabIndex={0}
      onClick={selectUnderCursor}
    >
      <code>
        {parts.before}
        <mark>{parts.marked}</mark>
        {parts.after}
      </code>
    </pre>
  );
}
