/** The ways to go to one element of a tensor. */
import { useState } from "preact/hooks";
import type { Value } from "../../document/document";
import type { FindRequest } from "../../document/schema";
import { parseIndex } from "./slices";

interface Props {
  value: Value;
  shape: number[];
  onIndex(index: number[]): void;
  onFind(wanted: FindRequest["wanted"]): void;
  onMistake(message: string): void;
}

export function Jump({ value: { stats, is_masked }, shape, onIndex, onFind, onMistake }: Props) {
  const [text, setText] = useState("");

  function go(event: Event) {
    event.preventDefault();
    try {
      onIndex(parseIndex(text, shape));
    } catch (error) {
      onMistake((error as Error).message);
    }
  }

  if (!shape.length) return null;
  return (
    <form class="tl-controls tl-jump" onSubmit={go}>
      <input
        type="text"
        aria-label="Go to index"
        placeholder={`Go to ${shape.map(() => 0).join(", ")}`}
        value={text}
        onInput={({ currentTarget }) => setText(currentTarget.value)}
      />
      <button type="button" onClick={() => onFind("largest")}>
        Largest
      </button>
      <button type="button" onClick={() => onFind("smallest")}>
        Smallest
      </button>
      {stats && stats.nan + stats.inf > 0 && !is_masked && (
        <button type="button" onClick={() => onFind("non-finite")}>
          First {stats.nan ? "NaN" : "inf"}
        </button>
      )}
    </form>
  );
}
