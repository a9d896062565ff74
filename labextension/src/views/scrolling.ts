/**
 * Brings a row into the part of its list that sticky rows leave free, as the list's
 * `scroll-padding` says. `scrollIntoView` would move the notebook too.
 */
export function scrollTo(list: Element | null, row: Element | null | undefined): void {
  if (!list || !row) return;
  const [outer, inner] = [list.getBoundingClientRect(), row.getBoundingClientRect()];
  const { scrollPaddingTop, scrollPaddingBottom } = getComputedStyle(list);
  const above = inner.top - outer.top - (parseFloat(scrollPaddingTop) || 0);
  const below = inner.bottom - outer.bottom + (parseFloat(scrollPaddingBottom) || 0);
  list.scrollTop += above < 0 ? above : Math.max(below, 0);
}
