/** Places in source text. Columns count characters, as in Python. */
import { lookup, type Doc, type File } from "./document";

export interface Range {
  file: File;
  line: number;
  col: number;
  endLine: number;
  endCol: number;
  function: string;
}

export function rangeOf(
  doc: Pick<Doc, "files" | "sites">,
  site: number | null | undefined,
): Range | undefined {
  const row = lookup(doc.sites, site);
  const file = row && doc.files[row.file];
  if (!row || !file) return undefined;
  const { line, col, end_line: endLine, end_col: endCol } = row;
  return { file, line, col, endLine, endCol, function: row.function };
}

/** Innermost first. */
export function framesOf(doc: Doc, stack: number | null | undefined): Range[] {
  const frames: Range[] = [];
  for (let row = lookup(doc.stacks, stack); row; row = lookup(doc.stacks, row.outer)) {
    const range = rangeOf(doc, row.site);
    if (range) frames.push(range);
  }
  return frames;
}

/** JavaScript and CodeMirror count UTF-16 units. */
export const toUnits = (line: string, col: number) => [...line].slice(0, col).join("").length;
export const toCharacters = (line: string, units: number) => [...line.slice(0, units)].length;

/** The part of the range that is on its first line. */
export function textOf({ file, line, col, endLine, endCol }: Range): string {
  const first = [...(file.lines[line] ?? "")];
  return first.slice(col, endLine === line ? endCol : undefined).join("");
}

export const shortName = ({ file, line }: Range) => `${file.name.split(/[\\/]/).at(-1)}:${line}`;
