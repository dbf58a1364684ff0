// Turns a file into an image that the server takes.

import { element } from "./dom.js";
import { Failure } from "./server.js";

const LONGEST_SIDE = 2048;

/** Drawing it anew turns a photo upright, drops its GPS position, and bounds its size. */
export async function dataUrlOf(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Failure(
      `${file.name} is not an image that this browser reads.`,
      "Take a PNG or a JPEG.",
    );
  });
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const pen = Object.assign(canvas.getContext("2d"), {
    fillStyle: "white",
    imageSmoothingQuality: "high",
  });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  return canvas.toDataURL(file.type === "image/png" ? "image/png" : "image/jpeg", 0.92);
}
