"""Write the data that the examples read into yamls/data/, from what is installed: python yamls/make_data.py

The texts are Python's language reference, its standard library and NumPy's docstrings. The conversations ask what
NumPy's functions do. The images are scikit-learn's copy of the UCI handwritten digits.
"""

import json
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

MODULES = ("argparse", "calendar", "difflib", "fractions", "heapq", "ipaddress", "statistics", "textwrap")


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def make_conversations(folder):
    """The conversations answer in two manners, and the preferences choose the one that says where to read more."""
    talks = []
    pairs = []
    for name in sorted(np.__all__):
        lines = (getattr(np, name).__doc__ or "").strip().splitlines()
        summary = next((line.strip() for line in lines if line.strip().endswith(".") and "(" not in line), "")
        if callable(getattr(np, name)) and 20 < len(summary) < 80 and summary[0].isupper():
            question = [{"role": "user", "content": f"What does numpy.{name} do?"}]
            endings = f"See help(numpy.{name}).", "I hope that helps!"
            better, worse = ([{"role": "assistant", "content": f"{summary} {ending}"}] for ending in endings)
            talks.append({"messages": question + (worse if len(talks) % 3 else better)})
            pairs.append({"prompt": question, "chosen": better, "rejected": worse})
    for name, rows in (("talks", talks), ("pairs", pairs)):
        write_lines(folder / f"{name}.jsonl", (row for number, row in enumerate(rows) if number % 20))
        write_lines(folder / f"{name}_held_out.jsonl", rows[::20])


def make(folder):
    (folder / "reference").mkdir(parents=True, exist_ok=True)
    held_out = "exceptions", "execmodel", "imaginary"
    for name, text in topics.items():
        if not any(topics[other][:200] in text or text[:200] in topics[other] for other in held_out):
            (folder / "reference" / f"{name}.txt").write_text(text, encoding="utf-8")
    (folder / "held_out.txt").write_text("\n".join(topics[name] for name in held_out), encoding="utf-8")

    library = Path(sysconfig.get_path("stdlib"))
    code = [(library / f"{name}.py").read_text(encoding="utf-8") for name in MODULES]
    write_lines(folder / "code.jsonl", ({"text": text} for text in code))
    docstrings = [text for name in np.__all__ if len(text := getattr(np, name).__doc__ or "") > 500]
    write_lines(folder / "docstrings.jsonl", ({"text": text} for text in sorted(set(docstrings))))

    texts = {"code": code, "prose": list(topics.values())}
    pieces = {kind: {each for text in texts[kind] for each in text.split("\n\n") if len(each) > 80} for kind in texts}
    rows = [{"text": text, "label": kind} for kind in pieces for text in sorted(pieces[kind])]
    write_lines(folder / "kinds.jsonl", (row for number, row in enumerate(rows) if number % 10))
    write_lines(folder / "kinds_held_out.jsonl", rows[::10])

    make_conversations(folder)

    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        place = folder / "digits" / ("train" if number % 5 else "held_out") / str(label)
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(place / f"{number}.png")


if __name__ == "__main__":
    make(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "data")
