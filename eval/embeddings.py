"""Compare a compressed embedding model with its source in sentence-transformers, which must be installed.

python eval/embeddings.py minilm sentence-transformers/all-MiniLM-L6-v2 wikitext2-test.txt
"""

import argparse
import random
from pathlib import Path

from sentence_transformers import SentenceTransformer

import blrinfer  # noqa: F401  (it registers the checkpoints' format)

_SENTENCES = 1000
_SHORTEST = 20  # characters


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("baseline")
    parser.add_argument("text", type=Path)
    options = parser.parse_args()
    parts = (part.strip() for line in options.text.read_text("utf-8").splitlines() for part in line.split(" . "))
    sentences = [part for part in parts if len(part) >= _SHORTEST]
    sentences = random.Random(0).sample(sentences, min(_SENTENCES, len(sentences)))
    ours, theirs = (
        SentenceTransformer(name).encode(sentences, normalize_embeddings=True)
        for name in (options.model, options.baseline)
    )
    cosines = (ours * theirs).sum(-1)
    print(f"{len(cosines)} sentences: mean cosine {cosines.mean():.4f}, least {cosines.min():.4f}")


if __name__ == "__main__":
    main()
