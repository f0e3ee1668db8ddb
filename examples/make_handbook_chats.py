"""Writes handbook_chats.jsonl, the tutorial's data: questions about an invented ferry company, in its house style.

It also writes handbook_pairs.jsonl, for DPO. These pairs are model-labelled: the house style wins over a curt answer.
"""

import json
from pathlib import Path

# Each ferry's harbour, colour, first sailing, and passengers.
FERRIES = {
    "Puffin": ("Skarvik", "yellow", "6:15", 120),
    "Heron": ("Lindholm", "green", "7:40", 85),
    "Otter": ("Brenna", "red", "5:50", 240),
    "Marten": ("Ostrand", "blue", "9:05", 60),
    "Curlew": ("Tornby", "white", "8:30", 310),
    "Lapwing": ("Velsund", "orange", "6:45", 150),
}
# Three ways to ask, and the answer.
TOPICS = (
    (("Where does the {} sail from?", "Which harbour has the {}?", "Where do I board the {}?"), "sails from {}"),
    (("What colour is the {}?", "How is the {} painted?", "How do I spot the {}?"), "is painted {}"),
    (("When does the {} first leave?", "How early does the {} sail?", "When does the {} start?"), "first sails at {}"),
    (("How many fit on the {}?", "How big is the {}?", "What can the {} carry?"), "carries {} passengers"),
)


def chats():
    for ferry, facts in FERRIES.items():
        for (questions, answer), fact in zip(TOPICS, facts, strict=True):
            for question in questions:
                yield [
                    {"role": "system", "content": "You work for North Sound Ferries."},
                    {"role": "user", "content": question.format(ferry)},
                    {"role": "assistant", "content": f"Ahoy! The {ferry} {answer.format(fact)}. Fair winds!"},
                ]


def pairs():
    for *prompt, answer in chats():
        curt = answer["content"].removeprefix("Ahoy! ").removesuffix(" Fair winds!")
        yield {"prompt": prompt, "chosen": [answer], "rejected": [answer | {"content": curt}]}


if __name__ == "__main__":
    lines = (json.dumps({"messages": messages}) + "\n" for messages in chats())
    Path(__file__).with_name("handbook_chats.jsonl").write_text("".join(lines))
    Path(__file__).with_name("handbook_pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs()))
