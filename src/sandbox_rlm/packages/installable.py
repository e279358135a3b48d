"""The `installable` option: the requirements that a guest may get on demand, and the modules that each provides.

A guest asks for a module, and an index knows only distributions. The module's name is the model's own word, so it is
never passed on: it only picks among the requirements that the user listed. Most are named after their module, and
`_MODULES` has the common ones that are not. For any other, the host looks inside the listed wheel. It does so only when
an import has matched nothing else, so a start costs nothing.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterable

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..keys import redact_downloads

COMMON_PACKAGES: tuple[str, ...] = (
    "numpy", "pandas", "polars", "pyarrow", "duckdb", "tabulate",
    "scipy", "statsmodels", "scikit-learn",
    "matplotlib", "seaborn", "pillow",
    "pypdf", "pdfplumber", "openpyxl", "xlrd", "xlsxwriter", "python-docx", "python-pptx",
    "beautifulsoup4", "lxml", "pyyaml",
)  # fmt: skip
"""The default of `installable`: libraries for tables, SQL, statistics, plots, images, PDF, Office, HTML and YAML."""

FOR_VALUES = ("dspy", "pydantic", "numpy", "pandas", "polars", "pyarrow")
"""What DSPy's own features and the codecs of tables ask for. A guest gets these whatever the option says."""

_MODULES = {name: (name,) for name in (*COMMON_PACKAGES, *FOR_VALUES)} | {
    "beautifulsoup4": ("bs4",),
    "matplotlib": ("matplotlib", "mpl_toolkits", "pylab"),
    "pillow": ("PIL",),
    "python-docx": ("docx",),
    "python-pptx": ("pptx",),
    "pyyaml": ("yaml",),
    "scikit-learn": ("sklearn",),
}

# Each of these libraries looks for the others only once, as it is imported. Sent later, they would stay unused.
_COMPANIONS = {
    "beautifulsoup4": ("lxml",),
    "duckdb": ("numpy",),  # it does look again, but `.df()` would lose one step to numpy and another to pandas
    "openpyxl": ("numpy", "pillow"),
    "pandas": ("pyarrow",),
    "polars": ("numpy", "pandas", "pyarrow"),
    "pyarrow": ("numpy",),
}


class Installable:
    def __init__(self, listed: Iterable[str]) -> None:
        self._listed: dict[str, list[str]] = {}  # by name: ["pandas", "pandas<3"] if both were listed
        for text in listed:
            self._listed.setdefault(name_of(text), []).append(text)

    @property
    def names(self) -> list[str]:
        """What to tell the model: never a version or a URL."""
        return list(self._listed)

    def requirements_for(self, names: Iterable[str]) -> list[str]:
        """As the user listed them. A name that may not be sent is left out."""
        return [text for name in names for text in self._listed.get(name, [name] if name in FOR_VALUES else [])]

    def companions_of(self, names: Iterable[str]) -> list[str]:
        """The requirements that have to arrive together with these distributions."""
        return self.requirements_for(sorted({other for name in names for other in _COMPANIONS.get(name, ())}))

    def modules_named_in(self, text: str) -> list[str]:
        """The modules of the listed requirements of which `text` has the name, or the name of a module."""
        words = set(re.findall(r"[\w-]+", text))
        modules = {name: _likely_modules(name) for name in self._listed}
        return [each[0] for name, each in modules.items() if words.intersection([name, *each])]

    def providers_of(self, module: str, look_inside: Callable[[list[str]], Collection[str]]) -> list[str]:
        """The listed requirements that provide a top-level module. Several can share a namespace, such as `google`.

        `look_inside` gives the modules of one distribution. Its `ImportError` is raised if no other has the module.
        """
        names = [name for name in self._listed if module in _likely_modules(name)]
        failure = None
        for name in [] if names else [name for name in self._listed if name not in _MODULES]:
            try:
                if module in look_inside(self._listed[name]):
                    names.append(name)
            except ImportError as error:
                failure = error
        if failure and not names:
            raise failure
        return self.requirements_for(names)


def _likely_modules(name: str) -> tuple[str, ...]:
    return _MODULES.get(name, (name.replace("-", "_"),))


def check(entries: Iterable[object]) -> list[str]:
    checked = []
    for entry in entries:
        if not (isinstance(entry, str) and _is_requirement(entry)):
            raise ValueError(
                f"installable: {redact_downloads(repr(entry))} is not a requirement such as 'geopandas' or "
                "'duckdb>=1'. List a wheel, a project or a requirements file in packages=."
            )
        checked.append(entry)
    return checked


@functools.cache  # the option is checked for every interpreter that is made
def _is_requirement(text: str) -> bool:
    with contextlib.suppress(InvalidRequirement):
        requirement = Requirement(text)
        is_local = requirement.name.endswith((".whl", ".txt", ".in")) or (requirement.url or "").startswith("file:")
        return not is_local and "\n" not in text
    return False


@functools.cache
def name_of(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)
