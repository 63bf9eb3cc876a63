"""Writes `api.md` from the docstrings. Run it after changing one: `python docs/build_api.py`."""

import inspect
import re
from pathlib import Path
from typing import Any

import megjax

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Built from the docstrings by `docs/build_api.py`. Examples assume `import jax, megjax` and
`import jax.numpy as jnp`, and run as tests.

Arrays may be JAX or NumPy ones. Options are static Python values, a list counts as a tuple, and
names are accepted in any letter case.
"""


def section(function: Any, prefix: str = "") -> str:
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    call = f"{prefix}{function.__name__}{inspect.Signature(parameters)}"
    text, _, example = (inspect.getdoc(function) or "").partition("Example:\n")
    text = re.sub(r"^  (\*?\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^Args:\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^Returns:\n +", "**Returns:** ", text, flags=re.MULTILINE)
    parts = [f"### {prefix}{function.__name__}", f"```python\n{call}\n```", text.strip()]
    if example:
        parts.append(f"```pycon\n{inspect.cleandoc(example)}\n```")
    return "\n\n".join(parts) + "\n"


def page() -> str:
    functions = [f for name in megjax.__all__ if inspect.isfunction(f := getattr(megjax, name))]
    parts = [INTRODUCTION]
    for title, package in (
        ("Pooling", "pooling"),
        ("Boxes", "roi"),
        ("Sampling", "sampling"),
        ("Repeating", "repeating"),
        ("Layouts and algorithms", "core"),
    ):
        own = [f for f in functions if f.__module__.startswith(f"megjax.{package}.")]
        own.sort(key=lambda f: (f.__module__, f.__code__.co_firstlineno))
        parts += [f"## {title}\n", *map(section, own)]
    adapter = megjax.megengine
    parts += ["## megjax.megengine\n", f"{inspect.getdoc(adapter)}\n"]
    parts += [section(getattr(adapter, name), "F.") for name in adapter.__all__]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
