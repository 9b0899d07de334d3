"""Compress a tiny random model of each class in transformers' own lists, and say which are right and which refused.

python models/walk.py                                  # all lists, which takes about half an hour on one core
python models/walk.py BertModel T5ForConditionalGeneration
"""

import argparse
import sys
import tempfile
import textwrap
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # for tests/

import transformers
from transformers.models.auto import modeling_auto

_LISTS = (
    "CAUSAL_LM",
    "IMAGE_TEXT_TO_TEXT",
    "MASKED_LM",
    "SEQUENCE_CLASSIFICATION",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "CTC",
    "IMAGE_CLASSIFICATION",
)


def listed() -> list[str]:
    entries = (own for name in _LISTS for own in getattr(modeling_auto, f"MODEL_FOR_{name}_MAPPING_NAMES").values())
    return list(dict.fromkeys(entry if isinstance(entry, str) else entry[0] for entry in entries))


def verdict(name: str, root: Path, data: Path) -> tuple[str, str]:
    from tests.architectures import NotTiny, walk

    try:
        refusal = walk(name, root, data)
    except NotTiny as error:
        return "untried", f"no tiny model could be made: {error}"
    except Exception as error:
        return "wrong", repr(error)
    return ("right", "") if refusal is None else ("refused", refusal)


def main() -> None:
    # The new process imports this file, and must not have blrinfer before it starts.
    from tests.architectures import check_in_a_new_process, write_data

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("classes", nargs="*", help="Default: all.")
    names, counts = parser.parse_args().classes or listed(), Counter[str]()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        root, data = Path(folder, "models"), write_data(Path(folder, "data"))
        for name in names:
            word, cause = verdict(name, root, data)
            counts[word] += 1
            print(f"{word:8}{name} {textwrap.shorten(cause, 400)}", flush=True)
        print(dict(counts), f"{len(check_in_a_new_process(root))} load in a new process")
    sys.exit(bool(counts["wrong"]))


if __name__ == "__main__":
    main()
