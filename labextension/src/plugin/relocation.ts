/** Finds a traced expression again in a file that may have been edited since it ran. */
import type { Range } from "../document/ranges";

const CONTEXT = 5;
const indentOf = (text: string) => text.search(/\S/);

/** The names of the classes and functions around a line, outermost first. Lines count from 1. */
function scopesAround(lines: string[], line: number): string[] {
  const names: string[] = [];
  let indent = indentOf(lines[line - 1] ?? "");
  for (const text of lines.slice(0, line - 1).reverse()) {
    const opening = /^\s*(?:(?:async\s+)?def|class)\s+([^\s(:[]+)/.exec(text);
    // Comments, strings and the ends of brackets can stand further left than their block.
    const opensBlock =
      opening || /^\s*(if|elif|else|for|while|with|try|except|finally)\b/.test(text);
    if (!opensBlock || indentOf(text) >= indent) continue;
    indent = indentOf(text);
    if (opening?.[1]) names.unshift(opening[1]);
  }
  return names;
}

/**
 * The range in these lines. Its own lines must be unchanged but for their indentation, and in the
 * same function. Their neighbours tell equal lines apart. Where doubt is left, there is no range.
 */
export function relocated(range: Range, lines: string[]): Range | undefined {
  const { file, line, endLine } = range;
  const known = Object.keys(file.lines).map(Number);
  if (known.every((number) => file.lines[number] === lines[number - 1])) return range;

  const then = (number: number) => file.lines[number]?.trim();
  const now = (number: number) => lines[number - 1]?.trim();
  const own = Array.from({ length: endLine - line + 1 }, (_, at) => line + at);
  const scopes = range.function.split(".").filter((name) => !name.startsWith("<"));
  const shifts = lines
    .map((_, at) => at + 1 - line)
    .filter((shift) => own.every((number) => then(number) === now(number + shift)))
    .filter((shift) => scopesAround(lines, line + shift).join() === scopes.join());

  /** How many lines agree on one side before the first that does not. Blank ones do not count. */
  const agreement = (from: number, step: number, shift: number) => {
    const filled = (textAt: typeof now, start: number) =>
      Array.from({ length: CONTEXT }, (_, at) => textAt(start + step * (at + 1))).filter(Boolean);
    const [old, current] = [filled(then, from), filled(now, from + shift)];
    return [...old, null].findIndex((text, at) => text !== current[at]);
  };
  const scored = shifts
    .map((shift) => {
      const sides = [agreement(line, -1, shift), agreement(endLine, 1, shift)];
      return { shift, least: Math.min(...sides), sum: sides.reduce((a, b) => a + b) };
    })
    .sort((a, b) => b.sum - a.sum);
  const [best, second] = scored;
  // Where the line had a twin, the one that is left may be that twin.
  const hadTwin = known.some((number) => number !== line && then(number) === then(line));
  if (!best?.sum || best.sum === second?.sum || (hadTwin && !best.least)) return undefined;

  const moved = (number: number) =>
    indentOf(lines[number + best.shift - 1] ?? "") - indentOf(file.lines[number] ?? "");
  return {
    ...range,
    line: line + best.shift,
    col: range.col + moved(line),
    endLine: endLine + best.shift,
    endCol: range.endCol + moved(endLine),
  };
}
