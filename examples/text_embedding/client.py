"""Ranks texts by how close they are in meaning to the first."""

import argparse
import sys

from carpool_client import CarpoolError, Client

TEXTS = [
    "How do I share a ride to work?",
    "The soup needs more salt.",
    "Commuters can split the cost of one car.",
    "Our train was an hour late.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", default=TEXTS)
    parser.add_argument("--server", default="localhost:8500")
    arguments = parser.parse_args()
    try:
        with Client(arguments.server) as client:
            embeddings = client.run("embed", {"text": arguments.texts})["embedding"]
    except CarpoolError as error:
        sys.exit(str(error))
    scores = embeddings @ embeddings[0]
    for score, text in sorted(zip(scores, arguments.texts, strict=True), reverse=True):
        print(f"{score:5.2f}  {text}")


if __name__ == "__main__":
    main()
