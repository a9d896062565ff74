/** Copies a text, and returns what to tell the user. */
export async function copy(text: string): Promise<string> {
  // A page that is not served over HTTPS or from localhost has no clipboard.
  const copied = await navigator.clipboard?.writeText(text).then(
    () => true,
    () => false,
  );
  return copied ? "Copied" : "Copy this";
}
