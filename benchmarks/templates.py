"""Writes docs/templates.md: what becomes of four kinds of chat under each original template that trl ships.

Run `make templates`.
"""

import argparse
import tempfile
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

from template_cases import CHATS, ORIGINALS, judge

HEAD = """# Chat templates

`make templates` writes this page. It prepares four chats under each of the {count} original templates that trl {trl}
ships, with bytes and the template's special tokens as the vocabulary. [The data guide](data.md#chats) has the rules.

Each answer must follow the very prompt that transformers renders for it, end in a stop token, and hold no word of a
user's or a tool's.

| result | means |
|---|---|
| equal to the twin | the labels also equal the generation tags of trl's twin, or the template's own |
| equal to the twin and a lead | they start with a newline or a header that the prompt lacks, and the twin omits |
| equal to the rendering | no twin renders the same text, so transformers' rendering is the only check |
| without ... | the template leaves that out. The rest is learned, and the summary counts the row |
| skipped | the template leaves the tool call out. The row is not learned, and the summary counts it |
| refused | the template raises an error, which stops the run with the row's line |

| templates | {kinds} |
|---|---|---|---|---|
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    out, by_results = parser.parse_args().out, defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for name in ORIGINALS:
            by_results[tuple(judge(name, kind, Path(folder)) for kind in CHATS)].append(name)
    rows = [f"| {', '.join(names)} | {' | '.join(results)} |\n" for results, names in by_results.items()]
    out.write_text(HEAD.format(count=len(ORIGINALS), trl=version("trl"), kinds=" | ".join(CHATS)) + "".join(rows))


if __name__ == "__main__":
    main()
