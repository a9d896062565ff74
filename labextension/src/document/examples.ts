/** The examples of the manual, one for each kind of finding. They are part of the bundle. */
import page from "../../../docs/examples.md";

export interface Example {
  /** Each starts with "-" if it is faulty, "+" if it is mended, and else with a space. */
  lines: string[];
  headline: string;
}

const SECTION = /^### `(.+)`\n\n```diff\n([^]*?)\n```\n\n> (.*)$/gm;
const examples = new Map<string, Example>(
  [...page.matchAll(SECTION)].map(([, kind = "", diff = "", headline = ""]) => [
    kind,
    { lines: diff.split("\n"), headline },
  ]),
);

export function exampleOf(kind: string): Example | undefined {
  return examples.get(kind);
}
