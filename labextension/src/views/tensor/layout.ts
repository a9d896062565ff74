/** How large the cells of a window's heatmaps are. */

export interface Size {
  width: number;
  height: number;
}

/** What is to be laid out. A side's labels are given by the length of the longest. */
export interface Grid {
  panels: number;
  rows: number;
  columns: number;
  rowLabel: number;
  columnLabel: number;
}

export interface Layout {
  /** In pixels. Cells with numbers that have none take the room that those need. */
  cell?: Size;
  hasNumbers: boolean;
  hasLabels: boolean;
  /** How many panels make a row, if all must be in sight. Only the outer ones then have labels. */
  across?: number;
}

const MOST_ROWS = 16;
const MOST_COLUMNS = 10;
export const MOST_LABELS = 48;
// These follow covers.css.
const [GAP, CAPTION, CHARACTER, LINE] = [6, 16, 6.1, 10];
const MOST_LABEL: Size = { width: 80, height: 64 };
const NUMBER: Size = { width: 44, height: 18 };

const canHoldNumbers = ({ rows, columns }: Grid) => rows <= MOST_ROWS && columns <= MOST_COLUMNS;

/** Each cell can be pointed at, and the panels scroll. */
export function roomyLayout(grid: Grid): Layout {
  if (canHoldNumbers(grid)) return { hasNumbers: true, hasLabels: true };
  const { panels, rows, columns, rowLabel, columnLabel } = grid;
  const room = panels > 4 ? 128 : panels > 1 ? 250 : 440;
  const side = Math.max(Math.min(Math.floor(room / Math.max(rows, columns)), 28), 1);
  const cell = {
    width: Math.max(side, Math.floor(24 / columns), 2 * Number(rows < 64), columnLabel && 12),
    height: Math.max(side, Math.min(Math.floor(128 / rows), 16), rowLabel && 12),
  };
  return { cell, hasNumbers: false, hasLabels: true };
}

/** All panels are in sight: with numbers if those fit, or else with labels, or else bare. */
export function fittedLayout(grid: Grid, area: Size): Layout {
  const margin = {
    width: Math.min(Math.ceil(grid.rowLabel * CHARACTER) + 3, MOST_LABEL.width),
    height: Math.min(Math.ceil(grid.columnLabel * CHARACTER), MOST_LABEL.height),
  };
  const inner = { width: area.width - margin.width, height: area.height - margin.height };
  const numbered = largest(grid, inner, NUMBER);
  if (canHoldNumbers(grid) && numbered.scale >= 1) {
    const cell = scaled(NUMBER, Math.min(numbered.scale, 1.3));
    return { cell, hasNumbers: true, hasLabels: true, across: numbered.across };
  }
  const square = { width: 1, height: 1 };
  const labelled = largest(grid, inner, square);
  const hasLabels = labelled.scale >= LINE;
  const { scale, across } = hasLabels ? labelled : largest(grid, area, square);
  const cell = scaled(square, Math.min(scale, 28));
  // A decoder's one query against many keys would be a hairline.
  const spare = (area.height - margin.height) / Math.ceil(grid.panels / across) - GAP - CAPTION;
  cell.height = Math.max(cell.height, Math.min(Math.floor(spare / grid.rows), 12 / grid.rows));
  return { cell, hasNumbers: false, hasLabels, across };
}

/** The number of panels to a row that allows the largest cells of some proportions. */
function largest({ panels, rows, columns }: Grid, area: Size, cell: Size) {
  const choices = Array.from({ length: panels }, (_, at) => {
    const across = at + 1;
    const width = area.width / across - GAP;
    const height = area.height / Math.ceil(panels / across) - GAP - CAPTION;
    return { across, scale: Math.min(width / columns / cell.width, height / rows / cell.height) };
  });
  return choices.reduce((best, each) => (each.scale > best.scale ? each : best));
}

/** Whole pixels keep the cells sharp, where that costs little room. */
function scaled({ width, height }: Size, scale: number): Size {
  const pixels = (length: number) => (length > 5 ? Math.floor(length) : Math.max(length, 0.05));
  return { width: pixels(width * scale), height: pixels(height * scale) };
}
