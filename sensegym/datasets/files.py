"""Open a file, a workbook, a directory, a LeRobot or Minari dataset or a frame in memory as one `Table`."""

import json
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from sensegym.datasets import stores
from sensegym.datasets.arrays import scan_arrays
from sensegym.datasets.bags import scan_bag
from sensegym.datasets.choices import AmbiguousLogError, Choices
from sensegym.datasets.stores import EXTRA, blaming
from sensegym.datasets.table import FILE, ROW, SURPLUS, WIDEST_VECTOR, Scan, Table
from sensegym.datasets.text import HEAD_LINES, TextLayout, count_lines, find_layout, layout_of, scan_text
from sensegym.datasets.trajectories import check_bytes, check_size, counted, listed
from sensegym.errors import SenseGymError, import_extra

PARQUET, ARROW = (".parquet", ".pq"), (".arrow", ".feather")
TEXT = (".csv", ".tsv", ".tab", ".txt", ".dat")
SHEETS, BAGS = (".xlsx", ".xlsm", ".xls", ".ods"), (".bag", ".db3", ".mcap")
UNSUPPORTED = (".json", ".jsonl", ".pkl", ".pickle", ".pt", ".mat", ".gz", ".zip")
LEROBOT_STATE = "observation.state"


def scan_sheet(path: Path, given: tuple[str, ...]) -> Scan:
    fastexcel = import_extra("fastexcel", EXTRA)
    with blaming(path):
        book, layouts = fastexcel.read_excel(path), {}
        for name in [name for name in book.sheet_names if name in given] or book.sheet_names:
            top = book.load_sheet(name, header_row=None, skip_rows=0, n_rows=HEAD_LINES, dtypes="string")
            rows = top.to_polars().rows()
            del top  # It holds the whole sheet.
            lines = [
                "\t".join(" ".join((cell or "").replace('"', "").split()) for cell in row) for row in rows
            ]
            with suppress(SenseGymError):  # A sheet of remarks, or an empty one.
                layouts[name] = layout_of(path, [f"{line}\t" if "\t" not in line else line for line in lines])
        if not layouts:
            raise SenseGymError(f"{path} has no sheet with a table of numbers")
        if len(layouts) > 1 or (given and given[0] not in layouts):
            cause = f"{path} has the sheets {listed(list(layouts))}, so choose one"
            raise AmbiguousLogError(cause, [{"topic": (name,)} for name in layouts])
        ((name, layout),) = layouts.items()
        sheet = book.load_sheet(name, header_row=None, skip_rows=layout.skipped, schema_sample_rows=None)
        cells = sheet.to_polars()
    names = dict(zip(cells.columns, layout.names, strict=False))
    frame = cells.lazy().select(pl.col(old).alias(new) for old, new in names.items())
    return Scan(frame, len(cells), layout.notes, first_row=layout.skipped + 1)


STORES: dict[str, Any] = {
    ".npz": stores.open_npz,
    ".npy": stores.open_npy,
    ".h5": stores.open_hdf5,
    ".hdf5": stores.open_hdf5,
    ".zarr": stores.open_zarr,
}


def _format(path: Path) -> str:
    """The suffix, or the one that stands for a directory which is a single recording."""
    if path.name.lower().endswith(".zarr.zip"):
        return ".zarr"
    if not path.is_dir():
        return (path.with_suffix("") if path.suffix == ".zstd" and _is_bag(path) else path).suffix.lower()
    if any((path / name).is_file() for name in (".zgroup", *stores.ZARR_ARRAY)):
        return ".zarr"
    return ".db3" if (path / "metadata.yaml").is_file() and any(map(_is_bag, path.iterdir())) else ""


def _is_bag(path: Path) -> bool:
    return bool(set(path.suffixes) & set(BAGS))


def _flatten(table: Table) -> Table:
    """Give each entry of a vector its own column, named `state[0]` unless `table.entry_names` has it."""
    schema = table.frame.collect_schema()
    columns = []
    for name, dtype in schema.items():
        if not (isinstance(dtype, pl.Array | pl.List) and dtype.inner.is_numeric()):
            columns.append(pl.col(name))
            continue
        entries = pl.col(name).arr if isinstance(dtype, pl.Array) else pl.col(name).list
        first = table.frame.drop_nulls(name).head(1).select(entries.len().max())
        width = dtype.size if isinstance(dtype, pl.Array) else first.collect().item() or 0
        if not 0 < width <= WIDEST_VECTOR:
            table.notes.append(
                f"Left out {name}, with {width:,} numbers a row; the limit is {WIDEST_VECTOR:,}."
            )
            continue
        names = table.entry_names.get(name)
        if not (isinstance(names, list) and len(set(map(str, names)) - set(schema)) == len(names) == width):
            names = [f"{name}[{index}]" for index in range(width)]
        table.vectors[name] = list(map(str, names))
        columns += [
            entries.get(index, null_on_oob=True).alias(str(entry)) for index, entry in enumerate(names)
        ]
        if isinstance(dtype, pl.List):
            columns.append(pl.when(entries.len() > width).then(pl.lit("longer")).alias(SURPLUS + name))
    table.frame = table.frame.select(columns)
    return table


def _aligned(frames: dict[Path, pl.LazyFrame], faults: dict[str, str]) -> list[pl.LazyFrame]:
    """Every frame with its columns spelled as they first were. One that some file lacks cannot be used."""
    names = {path: frame.collect_schema().names() for path, frame in frames.items()}
    if len(set(map(tuple, names.values()))) == 1:
        return list(frames.values())
    spelling = {name.casefold(): name for own in reversed(names.values()) for name in own}
    for path, own in names.items():
        for key in set(spelling) - {name.casefold() for name in own} - {SURPLUS}:
            faults[spelling[key]] = f"{path} lacks the column {spelling[key]!r}, which other files have"
    return [frame.rename(lambda name: spelling[name.casefold()]) for frame in frames.values()]


def _scan_file(path: Path, choices: Choices) -> Scan | None:
    """None for text, whose files are scanned together."""
    suffix = _format(path)
    if suffix in UNSUPPORTED:
        raise SenseGymError(f"{path}: {suffix} files are not read; save the table as CSV, Parquet or npz")
    if suffix in BAGS:
        return scan_bag(path, choices.topic)
    if suffix in SHEETS:
        return scan_sheet(path, choices.topic)
    if choices.topic:
        raise SenseGymError(f"--topic names a bag's topic or a workbook's sheet, and {path} is neither")
    if suffix in STORES:
        return scan_arrays(str(path), partial(STORES[suffix], path), choices.columns)
    if suffix in ARROW:
        return _counted(pl.scan_ipc(path, glob=False))
    return _counted(pl.scan_parquet(path, glob=False)) if suffix in PARQUET else None


def _counted(frame: pl.LazyFrame) -> Scan:
    return Scan(frame, frame.select(pl.len()).collect().item())


def _scan(name: str, paths: list[Path], choices: Choices, notes: list[str]) -> Table:
    frames: dict[Path, pl.LazyFrame] = {}
    texts: dict[TextLayout, list[Path]] = {}
    faults: dict[str, str] = {}
    entry_names: dict[str, list[str]] = {}
    files, layout, rows = [], None, 0
    for number, path in enumerate(paths):
        if scan := _scan_file(path, choices):
            frame = scan.frame.with_row_index(ROW)
            if _format(path) in SHEETS:
                frame = frame.filter(pl.any_horizontal(pl.exclude(ROW).is_not_null()))
            frames[path] = frame.with_columns([pl.lit(number, pl.UInt32).alias(FILE)] * (len(paths) > 1))
            rows, notes, faults = rows + scan.rows, notes + scan.notes, faults | scan.faults
            entry_names |= scan.entry_names
            files.append((str(path), "row", scan.first_row))
        else:
            layout = find_layout(path, layout)
            texts.setdefault(layout, []).append(path)
            files.append((str(path), "line", layout.skipped + 1))
    check_bytes(name, sum(path.stat().st_size for group in texts.values() for path in group))
    numbering = pl.col(FILE).cast(pl.Enum(map(str, paths))).to_physical().cast(pl.UInt32)
    for layout, group in texts.items():
        rows, notes = rows + count_lines(group, layout), notes + layout.notes
        frame = scan_text(group, layout, len(paths) > 1)
        frames[group[0]] = frame.with_columns(numbering) if len(paths) > 1 else frame
    check_size(name, rows)
    frame = pl.concat(_aligned(frames, faults), how="diagonal_relaxed")
    return Table(name, frame, rows, files, notes=notes, faults=faults, entry_names=entry_names)


def _lerobot_names(info: Path) -> Any:
    try:
        names = json.loads(info.read_bytes())["features"].get(LEROBOT_STATE, {}).get("names")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SenseGymError(f"{info} is damaged, or does not describe a LeRobot dataset") from error
    return next(iter(names.values()), None) if isinstance(names, dict) else names


def _is_minari(directory: Path) -> bool:
    metadata = directory / "metadata.json"
    return metadata.is_file() and b'"data_format"' in metadata.read_bytes()


def _unnest_structs(frame: pl.LazyFrame) -> pl.LazyFrame:
    """Name each field by its path, as in a file of arrays: `observations/achieved_goal`."""
    while structs := [name for name, dtype in frame.collect_schema().items() if dtype == pl.Struct]:
        frame = frame.unnest(structs, separator="/")
    return frame


def _recordings_in(directory: Path) -> list[Path]:
    """Visible files, and directories that are one recording."""
    visible = [path for path in directory.iterdir() if not path.name.startswith((".", "~"))]
    nested = {path for path in visible if path.is_dir() and not _format(path)}
    inner = [path for each in nested if not each.is_symlink() for path in _recordings_in(each)]
    return [path for path in visible if path not in nested and (path.is_file() or path.is_dir())] + inner


def _open_directory(directory: Path, choices: Choices) -> Table:
    info = directory / "meta" / "info.json"
    lerobot = info.is_file()
    visible = _recordings_in(directory / "data" if lerobot else directory)
    minari = _is_minari(directory) or _is_minari(directory / "data")
    if minari:
        visible = [path for path in visible if path.suffix != ".json"]
    paths = [
        path
        for path in sorted(visible, key=lambda path: (len(str(path)), str(path)))
        if _format(path) in (*PARQUET, *ARROW, *TEXT, *SHEETS, *BAGS, *STORES)
        and path.stem.lower() not in ("readme", "license", "licence")
    ]
    if not paths:
        raise SenseGymError(f"{directory} holds no table, file of arrays or bag")
    others = sorted(path.name for path in set(visible) - set(paths))
    notes = [f"Left out {counted(len(others), 'other file')}: {listed(others, 3)}."] if others else []
    table = _scan(str(directory), paths, choices, notes)
    table.file_per_episode = len(paths) > 1 and not lerobot
    table.unpadded = lerobot or minari
    if lerobot:
        table.entry_names[LEROBOT_STATE] = _lerobot_names(info)
    if minari:  # Its flags come one row before each episode's last observation, and split nothing.
        table.frame = _unnest_structs(table.frame.drop("terminations", "truncations", strict=False))
    return _flatten(table)


def open_table(source: Any, choices: Choices) -> Table:
    if not isinstance(source, str | PathLike):
        name = "the table"
        if choices.topic:
            raise SenseGymError("topic names a part of a file, and does not apply to a table in memory")
        opener = partial(stores.in_memory, source)
        scan = (
            _counted(source.lazy()) if hasattr(source, "lazy") else scan_arrays(name, opener, choices.columns)
        )
        frame, files = scan.frame.with_row_index(ROW), [(name, "row", 1)]
        return _flatten(
            Table(
                name,
                frame,
                scan.rows,
                files,
                notes=scan.notes,
                faults=scan.faults,
                entry_names=scan.entry_names,
            )
        )
    path = Path(source)
    if not (path.is_dir() or path.is_file()):
        raise SenseGymError(
            f"{path} is not a file or a directory" if path.exists() else f"{path} does not exist"
        )
    if path.is_dir() and not _format(path):
        return _open_directory(path, choices)
    return _flatten(_scan(str(path), [path], choices, []))
