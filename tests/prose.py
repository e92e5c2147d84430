"""Real models, and prompts that mean something to them."""

import random

from transformers import AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PEOPLE = ["The baker", "A sailor", "Her teacher", "One farmer", "His neighbour", "The old painter"]
DEEDS = ["sold", "found", "repaired", "counted", "borrowed", "painted"]
THINGS = ["apples", "boats", "lamps", "letters", "chairs", "kites"]


def prose(folder, tokens):
    """Token ids of a story that differs for each length."""
    pick = random.Random(tokens).choice
    sentences = (f"{pick(PEOPLE)} {pick(DEEDS)} {pick(range(2, 99))} {pick(THINGS)}." for _ in range(tokens))
    return AutoTokenizer.from_pretrained(folder).encode(" ".join(sentences), verbose=False)[:tokens]
