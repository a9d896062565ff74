/** Saves the graph as a file that looks the same without the page's styles. */

const STYLES = [
  ...[
    "fill",
    "stroke",
    "stroke-width",
    "stroke-dasharray",
    "stroke-linejoin",
    "opacity",
    "paint-order",
  ],
  ...["font-family", "font-size", "font-weight", "text-anchor", "dominant-baseline"],
];
const MOST_PIXELS = 16_000;

function standalone(svg: SVGSVGElement): string {
  const copy = svg.cloneNode(true) as SVGSVGElement;
  const originals = svg.querySelectorAll("*");
  const paint = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  // Mixed colours compute to color(srgb ...), which drawing programs do not read.
  const plain = (value: string) => {
    if (!paint || !value.startsWith("color(")) return value;
    paint.fillStyle = value;
    paint.fillRect(0, 0, 1, 1);
    return `rgb(${paint.getImageData(0, 0, 1, 1).data.slice(0, 3).join()})`;
  };
  copy.querySelectorAll("*").forEach((element, at) => {
    const computed = getComputedStyle(originals[at] ?? element);
    element.removeAttribute("style");
    for (const name of STYLES) element.setAttribute(name, plain(computed.getPropertyValue(name)));
  });
  copy.querySelectorAll("foreignObject").forEach((picker) => picker.remove());
  copy.setAttribute("width", String(svg.viewBox.baseVal.width));
  copy.setAttribute("height", String(svg.viewBox.baseVal.height));
  copy.removeAttribute("style");
  return new XMLSerializer().serializeToString(copy);
}

async function toPng(svg: Blob): Promise<Blob> {
  const image = Object.assign(new Image(), { src: URL.createObjectURL(svg) });
  await image.decode();
  URL.revokeObjectURL(image.src);
  const scale = Math.min(2, MOST_PIXELS / Math.max(image.width, image.height));
  const canvas = new OffscreenCanvas(image.width * scale, image.height * scale);
  canvas.getContext("2d")?.drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob();
}

export async function exportPicture(svg: SVGSVGElement, format: string): Promise<void> {
  const vector = new Blob([standalone(svg)], { type: "image/svg+xml" });
  const href = URL.createObjectURL(format === "png" ? await toPng(vector) : vector);
  Object.assign(document.createElement("a"), { href, download: `trace.${format}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
