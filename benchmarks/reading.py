"""Time `load_traces` on a small and a large file of each format, beside the format's bare parser.

    python -m benchmarks.reading [--large 5000] [--out output/benchmarks]

Each reading is a fresh process, so it pays for the libraries that its format needs. Times are CPU seconds,
after pandas and `sare_utils.inputs` are imported. The rows have no gold, so nothing is graded.
"""

import argparse
import json
import platform
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import datasets
import pandas as pd

SMALL, RESPONSE_STEPS, RESPONSE_TOKENS = 100, 12, 200
TIMER = """
import sys, time
import pandas as pd
from sare_utils.inputs.traces import load_traces
path = sys.argv[1]
began = time.process_time()
rows = len({reading})
print(time.process_time() - began, rows)
"""


def traces(count):
    """Rows of about 1,000 characters, each with a list of its steps and one of token ids."""
    chance, rows = random.Random(0), []
    for row in range(count):
        numbers = [chance.randrange(1000) for _ in range(RESPONSE_STEPS)]
        steps = [
            f'Step {at}: Add {n} to the "running total", which leaves {n + at} in all.'
            for at, n in enumerate(numbers)
        ]
        token_ids = [chance.randrange(50_000) for _ in range(RESPONSE_TOKENS)]
        rows.append(
            {"question": f"What is sum {row}?", "response": "\n".join(steps), "is_correct": row % 3 > 0}
            | {"steps": steps, "token_ids": token_ids}
        )
    return pd.DataFrame(rows)


def write_shards(table, folder):
    folder.mkdir()
    for shard in range(4):
        table[shard::4].to_parquet(folder / f"train-{shard:05}-of-00004.parquet", index=False)


def write_lines(table, path):
    table.to_json(path, orient="records", lines=True)


# A file name, a writer and a bare parser, which checks nothing and leaves a printed list as text.
FORMATS = {
    "JSON Lines": ("a.jsonl", write_lines, "pd.read_json(path, lines=True)"),
    "JSON Lines, gzipped": ("a.jsonl.gz", write_lines, "pd.read_json(path, lines=True)"),
    "JSON from pandas": ("a.json", pd.DataFrame.to_json, "pd.read_json(path)"),
    "CSV from pandas": ("a.csv", pd.DataFrame.to_csv, "pd.read_csv(path)"),
    "CSV from datasets": (
        "b.csv",
        lambda table, path: datasets.Dataset.from_pandas(table).to_csv(path),
        "pd.read_csv(path)",
    ),
    "Parquet": ("a.parquet", pd.DataFrame.to_parquet, "pd.read_parquet(path)"),
    "Excel": ("a.xlsx", pd.DataFrame.to_excel, "pd.read_excel(path)"),
    "Folder of shards": ("shards", write_shards, "pd.read_parquet(path)"),
    "save_to_disk": (
        "saved",
        lambda table, path: datasets.Dataset.from_pandas(table).save_to_disk(path),
        "__import__('datasets').load_from_disk(path).to_pandas()",
    ),
}


def cpu_seconds(reading, path, count):
    command = [sys.executable, "-c", TIMER.format(reading=reading), str(path)]
    seconds, rows = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    if int(rows) != count:
        raise SystemExit(f"{reading} gave {rows} rows of {path.name}, and not {count}.")
    return float(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--large", type=int, default=5000, help="rows of the large file")
    parser.add_argument("--out", type=Path, default=Path("output/benchmarks"))
    options = parser.parse_args()
    datasets.disable_progress_bars()
    tables, rows = {"small": traces(SMALL), "large": traces(options.large)}, []
    for format_name, (name, write, bare) in FORMATS.items():
        row = {"format": format_name}
        for size, table in tables.items():
            with tempfile.TemporaryDirectory() as folder:
                write(table, path := Path(folder) / name)
                row[size] = cpu_seconds("load_traces(path)", path, len(table))
                if size == "large":
                    row["large, bare parser"] = cpu_seconds(bare, path, len(table))
        rows.append(row)
    facts = {"small rows": SMALL, "large rows": options.large, "machine": platform.machine()}
    print(facts, pd.DataFrame(rows).to_string(index=False, float_format="{:.2f}".format), sep="\n")
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "reading.json").write_text(json.dumps(facts | {"rows": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
