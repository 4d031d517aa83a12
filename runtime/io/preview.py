"""The preview window. It uses Tk, because headless OpenCV builds have no GUI."""

import time
import tkinter as tk

import cv2
import numpy as np

from siamedge.runtime.boxes import Box
from siamedge.runtime.errors import InputError
from siamedge.runtime.io.writers import Results, draw_results
from siamedge.runtime.preprocessing.frames import Frame

MAX_DRAWS_PER_SECOND = 60


class PreviewWindow:
    """Displays frames and results. Q, Escape and the close button set `is_open` to False."""

    def __init__(self, first_frame: Frame) -> None:
        try:
            self._root = tk.Tk()
        except tk.TclError as error:
            raise InputError("show=True needs a display, and none can be opened. Use `video` instead.") from error
        height, width = first_frame.shape[:2]
        self._scale = min(
            1.0, 0.9 * self._root.winfo_screenwidth() / width, 0.9 * self._root.winfo_screenheight() / height
        )
        self._size = (round(width * self._scale), round(height * self._scale))
        self._root.title("SiamEdge")
        self._canvas = tk.Canvas(self._root, width=self._size[0], height=self._size[1], highlightthickness=0)
        self._canvas.pack()
        self._photo = tk.PhotoImage(master=self._root)
        self._canvas.create_image(0, 0, image=self._photo, anchor="nw")
        self.is_open = True
        self._root.protocol("WM_DELETE_WINDOW", self._request_close)
        for key in ("q", "<Escape>"):
            self._root.bind(key, self._request_close)
        self._last_draw_time, self._frames_since_draw, self._fps = time.perf_counter(), 0, 0.0

    def _request_close(self, *_: object) -> None:
        self.is_open = False

    def _draw(self, image: np.ndarray) -> None:
        self._photo.configure(data=cv2.imencode(".ppm", cv2.resize(image, self._size))[1].tobytes(), format="ppm")
        self._root.update()
        self._last_draw_time, self._frames_since_draw = time.perf_counter(), 0

    def begin_drag(self, frame: Frame) -> None:
        """Display `frame`, and let the user drag a box in it."""
        self._draw(draw_results(frame, {}, "Drag a box around the target"))
        outline = self._canvas.create_rectangle(0, 0, 0, 0, outline="#3cdc50", width=2)
        self._anchor: tuple[int, int] = (0, 0)
        self._dragged_box: Box | None = None

        def handle_press(event: tk.Event) -> None:
            self._anchor = (event.x, event.y)

        def handle_release(event: tk.Event) -> None:
            corners = np.sort(np.clip([self._anchor, (event.x, event.y)], 0, self._size), axis=0) / self._scale
            self._canvas.coords(outline, -9, -9, -9, -9)
            if (corners[1] - corners[0]).min() >= 4:  # A smaller box is an accidental click.
                self._dragged_box = Box(*corners[0].tolist(), *(corners[1] - corners[0]).tolist())

        self._canvas.bind("<ButtonPress-1>", handle_press)
        self._canvas.bind("<B1-Motion>", lambda event: self._canvas.coords(outline, *self._anchor, event.x, event.y))
        self._canvas.bind("<ButtonRelease-1>", handle_release)

    def poll_dragged_box(self) -> Box | None:
        """Process pending events, and return the dragged box once the mouse button is released."""
        self._root.update()
        return self._dragged_box

    def show(self, frame: Frame, results: Results) -> None:
        """Display `frame` with `results`, at most `MAX_DRAWS_PER_SECOND` times a second."""
        self._frames_since_draw += 1
        elapsed = time.perf_counter() - self._last_draw_time
        if elapsed >= 1 / MAX_DRAWS_PER_SECOND:
            self._fps += (self._frames_since_draw / elapsed - self._fps) * (0.2 if self._fps else 1)
            self._draw(draw_results(frame, results, f"{self._fps:.0f} FPS"))

    def close(self) -> None:
        """Destroy the window."""
        self._root.destroy()
