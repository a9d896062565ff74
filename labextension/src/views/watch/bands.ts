/** Stretches of steps whose numbers are NaN or inf. */

export const isBad = (number: number | null | undefined) =>
  typeof number === "number" && !Number.isFinite(number);

/**
 * The step that a click on entry `at` opens: its own, or in a band the one where that began.
 * Not every step has an entry, and a step can fail after this number of it was taken. So a failure
 * since the last finite entry is the beginning.
 */
export function stepToOpen(
  steps: number[],
  numbers: (number | null)[],
  at: number,
  failure: number | null,
): number {
  if (!isBad(numbers[at])) return steps[at] ?? 0;
  const finite = numbers.slice(0, at).findLastIndex(Number.isFinite);
  const first = steps[numbers.findIndex((number, place) => place > finite && isBad(number))] ?? 0;
  return failure !== null && (steps[finite] ?? 0) <= failure && failure < first ? failure : first;
}
