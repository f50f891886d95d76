"""Record what a release offers, into tests/releases/NAME: `python -m tools.record_release NAME COMMIT`.

examples/ gets the examples of its docs. signatures.json gets the parameters of each public function and class, and of
the classes' methods, and the names of their attributes. The tests hold every later version to both.
"""

import dataclasses
import inspect
import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


def examples(page):
    """The language, the title and the code of each block that is run. `bash` marks one that is only shown."""
    return [block for block in BLOCK.findall(page.read_text()) if block[1] or block[0] in ("python", "sh")]


def parameters(function):
    """As `name` or `name=`, with `*` before those that take only a keyword."""
    listed = []
    for each in inspect.signature(function).parameters.values():
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        listed += ["*"] * (each.kind == each.KEYWORD_ONLY and not any(name.startswith("*") for name in listed))
        listed.append(stars + each.name + "=" * (each.default is not each.empty))
    return " ".join(listed)


def signatures(pinned):
    """Of the names in a release's public_names.txt, where a class has parameters if users construct it."""
    found = {}
    for name, is_called in re.findall(r"^(devplace\.[\w.]+)(\(?)", pinned, re.MULTILINE):
        thing = pkgutil.resolve_name(":".join(name.rsplit(".", 1)))
        found[name] = parameters(thing) if is_called else None
        if inspect.isclass(thing) and not issubclass(thing, BaseException):
            fields = [each.name for each in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
            found |= {f"{name}.{field}": None for field in (*fields, *getattr(thing, "_fields", ())) if field[0] != "_"}
            for key, member in inspect.getmembers_static(thing):
                function = getattr(member, "__func__", member)
                if key[0] != "_" and inspect.isfunction(function) and function.__module__.startswith("devplace"):
                    found[f"{name}.{key}"] = parameters(function)
                elif key[0] != "_" and isinstance(member, property):
                    found[f"{name}.{key}"] = None
    return found


def main(name, commit):
    (folder := ROOT / "tests" / "releases" / name / "examples").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as old:
        subprocess.run(["tar", "x", "-C", old], input=subprocess.check_output(["git", "archive", commit]), check=True)
        for page in [Path(old, "README.md"), *Path(old, "docs").glob("*.md")]:
            blocks = [
                f"```{kind}{title and f' title={json.dumps(title)}'}\n{code}```\n"
                for kind, title, code in examples(page)
            ]
            if blocks:
                (folder / f"{page.stem}.txt").write_text("\n".join(blocks))
        for package in ("cli", "schemas"):
            Path(old, "devplace", package).symlink_to(Path(old, package))
        pinned = Path(old, "tests", "public_names.txt").read_text()
        recorded = subprocess.check_output(
            [sys.executable, __file__], input=pinned.encode(), env=os.environ | {"PYTHONPATH": old}
        )
    (folder.parent / "public_names.txt").write_text(pinned)
    (folder.parent / "signatures.json").write_bytes(recorded)


if __name__ == "__main__":
    if sys.argv[1:]:
        main(*sys.argv[1:])
    else:  # In the release's own code.
        print(json.dumps(signatures(sys.stdin.read()), indent=0))
