"""Print docs/operators.md from the registry of rules: `python tools/write_support_table.py > docs/operators.md`."""

import textwrap
from collections import defaultdict

from devplace.export.operators.aten.calls import FUNCTIONS
from devplace.export.support import support_table

table = [row for row in support_table() if row.family != "user"]
families: defaultdict[str, list[str]] = defaultdict(list)
notes: defaultdict[tuple[bool, str], list[str]] = defaultdict(list)
for row in table:
    families[row.family] += [row.op_type] * row.converts
    notes[row.converts, row.note].append(row.op_type)

print("# Operators\n")
print(f"{sum(row.converts for row in table)} Caffe2 operator types convert. `devplace ops` prints this list, and")
print("`tools/write_support_table.py` writes this page. [Add your own](converting.md#your-own-operators).\n")
print("| Family | Operators |\n| --- | --- |")
for family, op_types in sorted(families.items()):
    if op_types:
        print(f"| {family} | {', '.join(op_types)} |")
print("\n## PyTorch functions\n")
print("Nets that came from PyTorch call some of its functions through the operator ATen. These convert:\n")
print(textwrap.fill(", ".join(f"`{name}`" for name in sorted(FUNCTIONS, key=lambda name: name.strip("_"))) + ".", 120))
for converts, title, column in ((True, "Notes", "Note"), (False, "Refused", "Why standard ONNX cannot express it")):
    print(f"\n## {title}\n\n| Operators | {column} |\n| --- | --- |")
    for (is_converted, note), op_types in notes.items():
        if note and is_converted == converts:
            print(f"| {', '.join(op_types)} | {note} |")
