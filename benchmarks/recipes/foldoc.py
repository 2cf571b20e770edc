"""Writes documents.tsv and queries.tsv, in the folder given, from Debian's dict-foldoc.

The dictionary puts links in braces, so a sentence that links to exactly one other entry is a query for it. The entries
with five such sentences or more are the documents. Queries are held out by the entry that they come from.
"""

import csv
import gzip
import re
import string
import sys
import zlib
from collections import Counter
from pathlib import Path

DICTIONARY = Path("/usr/share/dictd")
DIGITS = string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/"


def number(digits):
    return sum(DIGITS.index(digit) * 64**power for power, digit in enumerate(reversed(digits)))


def plain(text):
    return re.sub("[{}]", "", text)


def main(folder):
    if not (DICTIONARY / "foldoc.index").exists():
        sys.exit("This needs the dictionary: apt-get install dict-foldoc")
    data, entries, places = gzip.decompress((DICTIONARY / "foldoc.dict.dz").read_bytes()), {}, {}
    for line in (DICTIONARY / "foldoc.index").read_text("utf-8").splitlines():
        word, start, length = line.split("\t")
        start = number(start)
        places.setdefault(word.lower(), start)
        heading, _, body = data[start : start + number(length)].decode().partition("\n\n")
        entries[start] = (heading.split("\n")[0], [" ".join(part.split()) for part in body.split("\n\n")])
    pairs = set()
    for source, (_, paragraphs) in entries.items():
        for sentence in (each for part in paragraphs for each in re.split(r"(?<=[.!?]) (?=[A-Z])", part)):
            links = {places.get(link.lower()) for link in re.findall(r"\{([^{}]*)\}", sentence)} - {None, source}
            query = re.sub(r"^(\d+\. )?<[^>]*> ", "", plain(sentence))  # without the entry's subject
            if len(links) == 1 and 8 <= len(query.split()) <= 40:
                pairs.add((query, links.pop(), "test" if zlib.crc32(str(source).encode()) % 10 == 0 else "train"))
    targets = sorted(start for start, count in Counter(pair[1] for pair in pairs).items() if count >= 5)
    ids = {start: f"{entries[start][0]} #{place}" for place, start in enumerate(targets)}
    queries = [(query, ids[target], split) for query, target, split in sorted(pairs) if target in ids]
    documents = [(ids[start], plain(" ".join([f"{entries[start][0]}:", *entries[start][1]]))) for start in targets]
    folder.mkdir(parents=True, exist_ok=True)
    for name, heading, rows in (
        ("documents", ("docid", "text"), documents),
        ("queries", ("query", "docid", "split"), queries),
    ):
        with (folder / f"{name}.tsv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="\t").writerows([heading, *rows])
    print(f"{len(documents)} documents, and queries: {dict(Counter(query[2] for query in queries))}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
