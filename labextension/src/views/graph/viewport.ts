/**
 * Pan and zoom. The pane scrolls only by code, so the wheel still scrolls the page,
 * and the browser can still bring a focused node into sight.
 */
import type { Box, Point, Size } from "../../graph/dot";
import { TEXT } from "./labels";

export const MARGIN = 10;
const READABLE = 10.05 / TEXT; // The scale at which text has 10 pixels, with a little to spare.
const LAPTOP = { width: 520, height: 500 }; // For a pane that is hidden, and so has no size.

/** The size of the largest picture that a pane shows whole, with text that can be read. */
export function roomIn({ clientWidth, clientHeight }: HTMLElement): Size {
  const { width, height } = clientWidth ? { width: clientWidth, height: clientHeight } : LAPTOP;
  return { width: width / READABLE - 2 * MARGIN, height: height / READABLE - 2 * MARGIN };
}

export class Viewport {
  scale = 1;
  /** Until the user pans or zooms, the picture follows the pane's size. */
  isTouched = false;
  private content: Size = { width: 0, height: 0 };

  constructor(
    readonly pane: HTMLElement,
    private readonly svg: SVGSVGElement,
  ) {}

  /** The part of the picture that shows. */
  get window(): Box {
    const [x, y] = this.toPicture([0, 0]);
    return {
      x,
      y,
      width: this.pane.clientWidth / this.scale,
      height: this.pane.clientHeight / this.scale,
    };
  }

  resize(content = this.content): void {
    this.content = content;
    const { clientWidth, clientHeight } = this.pane;
    // A pane's worth of space on every side lets any node sit anywhere.
    Object.assign(this.svg.style, {
      width: `${(content.width + 2 * MARGIN) * this.scale}px`,
      height: `${(content.height + 2 * MARGIN) * this.scale}px`,
      padding: `${clientHeight}px ${clientWidth}px`,
    });
  }

  toPane([x, y]: Point): Point {
    const { clientWidth, clientHeight, scrollLeft, scrollTop } = this.pane;
    return [
      clientWidth + (x + MARGIN) * this.scale - scrollLeft,
      clientHeight + (y + MARGIN) * this.scale - scrollTop,
    ];
  }

  toPicture([x, y]: Point): Point {
    const [left, top] = this.toPane([0, 0]);
    return [(x - left) / this.scale, (y - top) / this.scale];
  }

  /** Puts a point of the picture at a point of the pane. */
  place(point: Point, at: Point = [this.pane.clientWidth / 2, this.pane.clientHeight / 2]): void {
    const [x, y] = this.toPane(point);
    this.pane.scrollBy(x - at[0], y - at[1]);
  }

  zoom(factor: number, at: Point = [this.pane.clientWidth / 2, this.pane.clientHeight / 2]): void {
    const point = this.toPicture(at);
    this.scale = Math.min(Math.max(this.scale * factor, 0.02), 3);
    this.isTouched = true;
    this.resize();
    this.place(point, at);
  }

  /** With `isReadable`, a picture that is too large shows its top at a size that can be read. */
  fit(isReadable: boolean, top: Point = [this.content.width / 2, 0]): void {
    const { clientWidth, clientHeight } = this.pane;
    const [width, height] = [this.content.width + 2 * MARGIN, this.content.height + 2 * MARGIN];
    const whole = Math.min(clientWidth / width, clientHeight / height, 1.1) || 1;
    this.scale = isReadable ? Math.max(whole, READABLE) : whole;
    this.resize();
    const x = width * this.scale > clientWidth + 1 ? top[0] : this.content.width / 2;
    const spare = Math.max(clientHeight - height * this.scale, 0);
    this.place([x, -MARGIN], [clientWidth / 2, spare / 2]);
  }

  show(box: Box): void {
    const { x, y, width, height } = this.window;
    const [middle, top] = [box.x + box.width / 2, box.y];
    const isAcross =
      box.width > width
        ? middle > x && middle < x + width
        : box.x >= x && box.x + box.width <= x + width;
    const isDown = top >= y + 16 && top + 48 <= y + height;
    this.place([isAcross ? x + width / 2 : middle, isDown ? y + height / 2 : top]);
  }

  /** Pans for as long as the pointer is down. */
  drag(start: PointerEvent): void {
    let last = start;
    let isDragging = false;
    const move = (event: PointerEvent) => {
      if (
        !isDragging &&
        Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) < 4
      )
        return;
      // Capturing only now keeps a plain click on its node.
      if (!isDragging) this.pane.setPointerCapture(event.pointerId);
      isDragging = this.isTouched = true;
      this.pane.scrollBy(last.clientX - event.clientX, last.clientY - event.clientY);
      last = event;
    };
    const stop = new AbortController();
    addEventListener("pointermove", move, stop);
    for (const end of ["pointerup", "pointercancel"])
      addEventListener(end, () => stop.abort(), stop);
  }
}
