"""Every way of holding a table gives the same traces and problems."""

import datetime
import gzip
import io
import json
import pickle
import subprocess
import sys

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sare_utils import SareError, load_problems, load_traces
from sare_utils.inputs import hub, records
from sare_utils.inputs.cells import nested
from sare_utils.inputs.problems import COLUMNS, read_dataset
from sare_utils.settings import Settings

ROWS = [
    {"question": f"Half of {n}?", "response": f"Halve {n}.\nThe answer is {n / 2}.", "answer": str(n / 2)}
    for n in range(12)
]
FRAME = pd.DataFrame(ROWS)


def assert_clean(source, rows=ROWS):
    pd.testing.assert_frame_equal(load_traces(source), load_traces(pd.DataFrame(rows)))
    pd.testing.assert_frame_equal(load_problems(source)[COLUMNS], load_problems(pd.DataFrame(rows))[COLUMNS])


def workbook(**sheets):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet.iter_rows() for cell in row if cell.value == 0.25):
            cell.number_format = "0%"
    book.save(stream)
    return stream.getvalue()


GRID = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
FILES = {
    "a.jsonl": ROWS,
    **{f"{way}.json": FRAME.to_json(orient=way) for way in ("columns", "index", "split", "table")},
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "wrapped.json": json.dumps({"model": {"name": "m"}, "outputs": ROWS}),
    "a.xlsx": workbook(Notes=[["About the answer"]], Data=[["My results"], [], *GRID[:3], [], *GRID[3:]]),
    "10:30 [old].csv": FRAME.to_csv(),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file(write, name):
    assert_clean(write(FILES[name], name))


def test_tables_in_memory():
    assert load_traces(FRAME)["response"].tolist() == [row["response"] for row in ROWS]
    data = datasets.Dataset.from_list(ROWS)
    assert_clean(data.with_format("numpy"))
    assert_clean(data.select([5, 1]), [ROWS[5], ROWS[1]])
    assert_clean(datasets.DatasetDict(train=data.take(2), test=data))
    assert_clean(FRAME.convert_dtypes().reindex(range(13)).set_axis([7] * 13))
    names = {read_dataset(table, Settings())[0] for table in (FRAME, data, FRAME[:3])}
    assert len(names) == 2
    with pytest.raises(SareError, match="the DataFrame: row 2: it needs a question"):
        load_traces(FRAME.assign(question=["q", *[None] * 11]))
    with pytest.raises(SareError, match="give a file, a folder"):
        load_traces(7)


def test_folders_and_shards(tmp_path, write):
    data = datasets.Dataset.from_list(ROWS)
    data.save_to_disk(tmp_path / "saved", num_shards=3)
    datasets.DatasetDict(a=data.take(2), b=data).save_to_disk(tmp_path / "splits")
    for shard, part in enumerate([FRAME[:5], FRAME[5:]]):
        write(part.to_parquet(), f"snapshot/data/test-0000{shard}-of-00002.parquet")
        write(part.to_dict("records"), f"shards/part{shard}.jsonl")
    write(FRAME[:2].to_parquet(), "snapshot/data/train-00000-of-00001.parquet")
    write('{"accuracy": 1}', "shards/metrics.json")
    for source in ("saved", "splits::b", "snapshot", "shards", "shards/part*.jsonl"):
        assert_clean(f"{tmp_path}/{source}")
    for source in ("saved[:2]", "splits::a", "snapshot::train", "shards[:2]"):
        assert_clean(f"{tmp_path}/{source}", ROWS[:2])
    with pytest.raises(SareError, match=r"choose one of its splits \(a, b\)"):
        load_traces(tmp_path / "splits")
    write([ROWS[0], {"response": "r"}], "shards/part2.jsonl")
    with pytest.raises(SareError, match=r"part2\.jsonl, line 2: it needs a question"):
        load_traces(tmp_path / "shards")


def test_files_that_a_folders_layout_leaves_out_are_named(tmp_path, write, caplog):
    write(ROWS, "mixed/test.jsonl")
    write(ROWS, "mixed/more.jsonl")
    assert len(load_traces(tmp_path / "mixed")) == 12 and "Not read: more.jsonl." in caplog.text


def test_no_script_is_run_and_no_pickle_loaded(tmp_path, write):
    mark = tmp_path / "ran"

    class Marks:
        def __reduce__(self):
            return mark.touch, ()

    write(f"open({str(mark)!r}, 'w')", "scripted/scripted.py")
    write(pickle.dumps(Marks()), "pickled/train.pkl")
    for source in ("scripted", "pickled", "pickled/train.pkl"):
        with pytest.raises(SareError, match="Cannot read"):
            load_traces(tmp_path / source)
    assert not mark.exists()


def test_a_hub_datasets_id(monkeypatch):
    data, asked = datasets.Dataset.from_list(ROWS), []

    def load_dataset(hub_id, config, split):
        asked.append((hub_id, config, split))
        if hub_id == "owner/absent":
            raise FileNotFoundError("no such dataset")
        splits = datasets.DatasetDict(train=data.take(2), test=data)
        return splits[split] if split else splits

    monkeypatch.setattr(hub, "dataset_trouble", lambda _: None)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert_clean("owner/Halves-1.5")
    assert_clean("owner/halves:main:train", ROWS[:2])
    assert asked[-1] == ("owner/halves", "main", "train")
    assert read_dataset("owner/Halves", Settings())[0] == "owner/Halves"
    assert read_dataset("openai/gsm8k", Settings())[0] == "gsm8k"
    with pytest.raises(SareError, match=r"Cannot get owner/absent .*no such dataset"):
        load_problems("owner/absent")

    monkeypatch.setattr(records, "MAX_BYTES", 300)
    with pytest.raises(SareError, match=r"over the limit.*first rows"):
        load_traces("owner/halves")
    assert len(load_traces("owner/halves[:3]")) == 3

    asked.clear()
    for mistyped in ("results/traces.jsonl", "./results/traces", "traces"):
        with pytest.raises(SareError, match="There is no file"):
            load_traces(mistyped)
    assert not asked


def test_class_labels_come_as_their_names(tmp_path):
    data = datasets.Dataset.from_list([{"question": "1 + 1?", "choices": ["1", "3", "2"], "answer": 2}])
    data = data.cast_column("answer", datasets.ClassLabel(names=list("ABC")))
    data.to_parquet(tmp_path / "a.parquet")
    assert load_problems(data)["gold"][0] == load_problems(tmp_path / "a.parquet")["gold"][0] == "C"


@pytest.mark.parametrize("dtype", ["float32", "float16", "Float32", "float32[pyarrow]"])
def test_a_narrow_float_keeps_its_digits(write, dtype):
    table = pd.DataFrame({"question": ["q", "r"], "response": "The answer is 2.7", "gold": [2.7, None]})
    table = table.astype({"gold": dtype})
    for source in (table, write(table.to_parquet(), "a.parquet")):
        traces = load_traces(source)
        assert traces["gold"].tolist() == ["2.7", None] and traces["correct"].tolist() == [True, None]


@pytest.mark.parametrize(
    ("separator", "gold"), [(";", "0,125"), (";", "3,142"), (";", "-3,142 €"), ("\t", "0,125")]
)
def test_a_comma_that_may_be_a_decimal_point_is_refused(write, separator, gold):
    file = write(f"question;response;answer\nq;r;7\ns;t;{gold}\n".replace(";", separator), "a.csv")
    for load in (load_problems, load_traces):
        with pytest.raises(SareError, match=r"line 3: the answer .* could be \d\.\d+ or \d+"):
            load(file)


def test_a_comma_beside_a_decimal_point_separates_thousands(load):
    traces = load("question;response;answer\nq;The answer is 3142;3,142\ns;t;0.5\n", "a.csv")
    assert traces["correct"].tolist() == [True, False]


def test_a_gold_that_is_not_read_as_a_number_may_hold_any_comma(load):
    row = {"question": "q", "response": "The answer is 0,125", "answer": "0,125"}
    assert load([row], kind="text")["correct"][0] and load([row | {"correct": True}])["correct"][0]


def test_what_excel_does_to_cells(write):
    head = ["question", "answer"]
    file = write(workbook(A=[head, ["q", 0.25], ["r", 7]], B=[head, ["s", 1]]), "a.xlsx")
    with pytest.raises(SareError, match=r"\(A, B\) as a\.xlsx::SHEET"):
        load_problems(file)
    assert set(load_problems(f"{file}::A")["gold"]) == {"25", "7"}
    with pytest.raises(SareError, match="cell A2 was cut off"):
        load_problems(write(workbook(A=[head, ["q" * 40_000, 1]]), "a.xlsx"))
    with pytest.raises(SareError, match=r"row 2: the answer is a date"):
        load_problems(write(workbook(A=[head, ["Half of 1?", datetime.datetime(2026, 1, 2)]]), "a.xlsx"))


WHOLE = gzip.compress(FRAME.to_csv().encode(), mtime=0)
DAMAGED = {
    "cut.csv.gz": WHOLE[:-30],
    "garbled.csv.gz": WHOLE[:10] + b"\xff" * 20 + WHOLE[30:],
    "a.jsonl.xz": b"not compressed at all",
    "a.jsonl.bz2": b"not compressed at all",
    "a.xlsx": FILES["a.xlsx"][:-200],
    "a.parquet": FRAME.to_parquet()[:-200],
    "a.arrow": b"not a table",
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_is_a_clear_error(load, name):
    with pytest.raises(SareError, match=f"Cannot read .*{name}"):
        load(DAMAGED[name], name)


TEXTS = st.lists(st.text(st.sampled_from("ab '\"\\\n,[]().é\u2028")), min_size=1, max_size=6)


@settings(derandomize=True)
@given(TEXTS, st.lists(st.integers(-(10**6), 10**6), min_size=1))
def test_a_printed_list_is_read_back(texts, numbers):
    array = np.array(texts, object)
    assert nested(str(array)) == nested(str(texts)) == nested(str(list(np.array(texts)))) == texts
    assert (
        nested(str(np.array([{"text": array, "n": np.array(numbers, "int32")}] * 2)))
        == [{"text": texts, "n": numbers}] * 2
    )


def test_a_list_that_numpy_cut_short_is_refused(load):
    table = pd.DataFrame([ROWS[0] | {"token_ids": np.arange(2000)}])
    with pytest.raises(SareError, match=r"line 2: NumPy left items out.*--column token_ids="):
        load(table.to_csv(), "a.csv")


def test_reading_a_file_does_not_import_datasets(write):
    program = (
        "import sys, sare_utils as sare\n"
        "for file in sys.argv[1:]: sare.load_problems(file)\n"
        "assert not {'datasets', 'torch', 'openpyxl'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, write(ROWS), write(FRAME.to_csv(), "a.csv")], check=True)
