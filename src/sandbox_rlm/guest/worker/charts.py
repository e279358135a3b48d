"""There is no screen, so a chart or a picture that code shows is saved, and named in the step's text.

The paths of those files, and of figures that code saves by itself, go to the host with the step's result.
"""

import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...values.plain import is_a

_MOST_ITEMS = 100


class Charts:
    def __init__(self, root: str) -> None:
        self.are_outputs_kept = False
        self._root = root
        self._last_closed: Any = None
        self._paths: list[str] = []
        self._last_saved_axes: list[Any] = []  # of the figure that the last of the paths holds
        # By module, what to do once it is loaded.
        self.adjustments: dict[str, Callable[[Any], None]] = {
            "matplotlib.pyplot": self._adjust_pyplot,
            "matplotlib.figure": lambda module: self._adjust_figure(module.Figure),
            "PIL.Image": lambda module: self._replace_show(module.Image),
            "plotly.io._renderers": self._replace_show,
            "altair": lambda module: self._replace_show(module.TopLevelMixin),
            "IPython.display": lambda module: setattr(module, "display", self.display),
        }

    def display(self, *things: object, **_: object) -> None:
        """As in a notebook."""
        for thing in things:
            if not self._save(thing):
                print(repr(thing))

    def save_if_chart(self, value: Any) -> bool:
        """For a step's last expression. A picture that was only opened is no chart, and nor is a blank figure."""
        if _is_web_chart(value):
            return self._save(value)
        if is_a(value, "matplotlib.figure", "Figure"):  # it stays open, since code that names it may draw on
            return not _is_blank(value) and self._save(value, closes=False)
        figures = dict.fromkeys(_figures_in(value)) if "matplotlib.artist" in sys.modules else {}
        for figure in figures:
            self._save(figure)
        return bool(figures)

    def take_paths(self) -> list[str]:
        """Of the charts since the last time, relative to the working directory if they are in it."""
        paths, self._paths, self._last_saved_axes = self._paths, [], []
        return list(dict.fromkeys(path.removeprefix(f"{self._root}/") for path in paths))

    def _adjust_figure(self, figure_class: Any) -> None:
        self._replace_show(figure_class)
        save = figure_class.savefig

        @functools.wraps(save)
        def savefig(figure: Any, fname: Any, *args: Any, **kwargs: Any) -> Any:
            result = save(figure, fname, *args, **kwargs)
            if isinstance(fname, (str, os.PathLike)):
                path = os.path.abspath(os.fsdecode(fname))
                if not (os.path.splitext(path)[1] or kwargs.get("format")):  # matplotlib has added a suffix
                    path = f"{path}.{figure.canvas.get_default_filetype()}"
                self._paths.append(path)
                self._last_saved_axes = figure.axes
            return result

        figure_class.savefig = savefig

    def _replace_show(self, owner: Any) -> None:
        owner.show = functools.wraps(owner.show)(lambda thing, *_, **__: self.display(thing))

    def _adjust_pyplot(self, pyplot: Any) -> None:
        save = pyplot.savefig

        @functools.wraps(pyplot.show)
        def show(*_: Any, **__: Any) -> None:
            # `plt.figure(); frame.plot()` leaves a blank figure behind, since pandas makes one of its own.
            self.display(*(figure for figure in map(pyplot.figure, pyplot.get_fignums()) if not _is_blank(figure)))
            pyplot.close("all")

        @functools.wraps(save)
        def savefig(*args: Any, **kwargs: Any) -> Any:
            # After `show`, pyplot's own would save a new, blank figure.
            is_after_show = self._last_closed is not None and not pyplot.get_fignums()
            return (self._last_closed.savefig if is_after_show else save)(*args, **kwargs)

        pyplot.show, pyplot.savefig = show, savefig

    def _save(self, thing: Any, closes: bool = True) -> bool:
        if _is_drawing(thing):
            figure = thing.figure
            if figure.axes and figure.axes == self._last_saved_axes:  # saved and then shown, it is still one chart
                self._paths.pop()
            self._write("png", lambda path: figure.savefig(path, bbox_inches="tight"))
            if closes and (pyplot := sys.modules.get("matplotlib.pyplot")):
                pyplot.close(figure)
                self._last_closed = figure
        elif is_a(thing, "PIL.Image", "Image"):
            fits_png = thing.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
            self._write("png" if fits_png else "tiff", thing.save)
        elif _is_web_chart(thing):
            self._write("html", getattr(thing, "write_html", None) or thing.save)
        else:
            return self._save_as_for_notebook(thing)
        return True

    def _save_as_for_notebook(self, thing: Any) -> bool:
        for method, suffix in (("_repr_png_", "png"), ("_repr_jpeg_", "jpg"), ("_repr_svg_", "svg")):
            data = getattr(thing, method)() if hasattr(type(thing), method) else None
            data = data[0] if isinstance(data, tuple) else data  # with its metadata
            if isinstance(data, str):
                from binascii import a2b_base64

                data = data.encode() if suffix == "svg" else a2b_base64(data)
            if data:
                self._write(suffix, functools.partial(_write_bytes, data))
                return True
        return False

    def _write(self, suffix: str, write: Callable[[str], object]) -> None:
        folder = os.path.join(self._root, "outputs") if self.are_outputs_kept else self._root
        os.makedirs(folder, exist_ok=True)
        for number in itertools.count(1):
            try:
                open(path := f"{folder}/chart-{number}.{suffix}", "x").close()
                break
            except FileExistsError:
                pass
        self._last_saved_axes = []
        try:
            write(path)
        except BaseException:
            os.unlink(path)
            raise
        self._paths.append(path)
        print(f"[Sandbox] The chart was saved as {os.path.relpath(path, self._root)}.")


def _figures_in(value: Any, depth: int = 2) -> Iterator[Any]:
    """A plotting function gives what it drew: axes, lines or bars, often in a list, a dict or an array."""
    items: Iterable[Any] = ()
    if _is_drawing(value) and value.figure is not None and not _is_blank(value.figure):
        yield value.figure
    elif isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
    elif is_a(value, "numpy", "ndarray") or is_a(value, "pandas", "Series"):
        items = getattr(value, "flat", value) if value.dtype == object else ()
    for item in itertools.islice(items, _MOST_ITEMS if depth else 0):
        yield from _figures_in(item, depth - 1)


def _is_drawing(thing: object) -> bool:
    return is_a(thing, "matplotlib.artist", "Artist") or is_a(thing, "seaborn.axisgrid", "_BaseGrid")


def _is_blank(figure: Any) -> bool:
    return bool(figure.get_children() == [figure.patch])


def _is_web_chart(thing: object) -> bool:
    return is_a(thing, "plotly.basedatatypes", "BaseFigure") or is_a(thing, "altair", "TopLevelMixin")


def _write_bytes(data: bytes, path: str) -> None:
    with open(path, "wb") as file:
        file.write(data)
