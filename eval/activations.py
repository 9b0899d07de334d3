"""Measure what int8 activations cost a checkpoint: its perplexity with none, as it is saved, and with all it can have.

python eval/activations.py CHECKPOINT --text wikitext2-test.txt
"""

import argparse
import json
import tempfile
from pathlib import Path

from blrinfer.eval.perplexity import measure
from blrinfer.models.checkpoint.summary import inspect


def variant(checkpoint: Path, folder: Path, activations: str) -> Path:
    """Make a checkpoint of links to the same files, whose trellis-coded layers all have activations of that type."""
    folder.mkdir()
    config = json.loads((checkpoint / "config.json").read_text("utf-8"))
    for record in config["quantization_config"]["layers"].values():
        if "activations" in record:
            record["activations"] = activations
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    for file in checkpoint.iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file.resolve())
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--text", required=True)
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--max-windows", type=int)
    args = parser.parse_args()

    inspect(args.checkpoint)
    found: dict[float, float] = {}  # the perplexity at each share of int8, so that no model is scored twice
    with tempfile.TemporaryDirectory() as root:
        none, every = (variant(args.checkpoint, Path(root, name), name) for name in ("float", "int8"))
        for name, folder in (("float", none), ("saved", args.checkpoint), ("int8", every)):
            if (share := inspect(folder)["int8_activations"]) not in found:
                result = measure(str(folder), args.text, args.seq_len, args.max_windows)
                assert result is not None
                found[share] = result["perplexity"]
            row = {"int8_activations": share, "perplexity": found[share], "ratio": found[share] / found[0]}
            print(json.dumps({"activations": name, **row}), flush=True)


if __name__ == "__main__":
    main()
