"""Why JSON and CSV are not left to pyarrow or `datasets`. If a library's half of a test fails, ours may be needless."""

import datasets
import pyarrow.csv
import pyarrow.json
import pytest

from data_cases import corpus_of, epoch, texts, write
from sennit.errors import DataError


def by_datasets(kind, path, **keywords):
    read = datasets.Dataset.from_json if kind == "json" else datasets.Dataset.from_csv
    return read(str(path), cache_dir=str(path.parent / "datasets"), **keywords).to_list()


def test_a_date_in_json_stays_text(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"text": "2024-01-02"}])
    assert texts(epoch(corpus_of(path, tmp_path))) == ["2024-01-02<e>"]
    assert [{"text": "2024-01-02"}] not in (pyarrow.json.read_json(path).to_pylist(), by_datasets("json", path))


def test_a_number_in_csv_stays_text(tmp_path):
    path = write(tmp_path / "a.csv", "text\n007\nNA\n")
    assert texts(epoch(corpus_of(path, tmp_path))) == ["007<e>NA<e>"]
    assert (
        pyarrow.csv.read_csv(path)["text"].to_pylist() == [row["text"] for row in by_datasets("csv", path)] == [7, None]
    )


def test_an_open_quote_swallows_no_rows(tmp_path):
    path = write(tmp_path / "a.tsv", 'id\ttext\n1\t"One\n2\tTwo\n3\t5" long\n')
    with pytest.raises(DataError, match="line 2"):
        corpus_of(path, tmp_path)
    options = pyarrow.csv.ParseOptions(delimiter="\t", newlines_in_values=True)
    assert len(pyarrow.csv.read_csv(path, parse_options=options)) == len(by_datasets("csv", path, sep="\t")) == 1
