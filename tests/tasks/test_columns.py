"""What kind a table's column is, and the values that it gives."""

from datetime import date, datetime, timedelta

import numpy as np
import pytest

from fedcouple.errors import FedcoupleError
from fedcouple.tasks.loading import load_site, load_task

DAYS = [date(2026, 1, 5) + timedelta(9 * step) for step in range(20)]
SINCE_1970 = [[(day - date(1970, 1, 1)).days] for day in DAYS]
AMOUNTS = list(range(50, 150, 5))


@pytest.fixture
def table(csv):
    def save(cells, name="c", file="set", **options):
        rows = "".join(f'"{cell}",0,{"ab"[row % 2]}\n' for row, cell in enumerate(cells))
        return csv(f"{name},zero,label\n{rows}", file, **options)

    return save


@pytest.fixture
def read(table):
    """The column as the schema has it, and its features in the order of the rows."""

    def read(cells, **options):
        settings = table(cells, **options)
        schema = load_task(settings).schema
        return schema.columns[0], load_site(settings, schema).inputs[:, :-1].tolist()

    return read


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%d-%b-%y",
        "%b %d, %Y",
        "%A, %d %B %Y",
        "%d/%m/%Y",
        "%m/%d/%y",
        "%d.%m.%Y",
        "%Y/%m/%d 0:00",
    ],
)
def test_dates(read, form):
    assert read(day.strftime(form) for day in DAYS)[1] == SINCE_1970


@pytest.mark.parametrize(
    ("cells", "days"),
    [
        (["1970-01", "1970-02"], [0, 31]),
        (["Jan-70", "Feb-70"], [0, 31]),
        (["1970-01-02T07:00:00+01:00", "Jan 3rd, 1970 6:00 PM"], [1.25, 2.75]),
        (["06:00", "18:00:00"], [0.25, 0.75]),
    ],
)
def test_months_and_times(read, cells, days):
    assert read(cells)[1] == [[day] for day in days]


def test_an_ambiguous_date_needs_the_order(read):
    cells = ["01/01/1970", "01/02/1970"]
    with pytest.raises(FedcoupleError, match=r"line 3, column 'c': '01/02/1970' .* set data\.date-order"):
        read(cells)
    assert (read(cells, date_order="dmy")[1], read(cells, date_order="mdy")[1]) == ([[0], [31]], [[0], [1]])


@pytest.mark.parametrize(
    "cells",
    [
        [1767225600000 + 100 * step for step in range(60)],
        [datetime(2026, 1, 5) + timedelta(seconds=step) for step in range(60)],
    ],
)
def test_time_stamps_keep_their_differences(read, cells):
    values = np.ravel(read(cells)[1])
    assert values / values[1] == pytest.approx(range(60), rel=1e-5)


def test_a_long_column_of_measurements_is_read_like_a_short_one(read):
    values = [row / 8 for row in range(400)]
    assert read([-999, *values], gaps=-999)[1] == [[value] for value in (399 / 16, *values)]
    with pytest.raises(FedcoupleError, match="line 3, column 'c': '1_5' is not a number"):
        read([0, "1_5", *values])


def test_numbers_that_float32_holds_are_left_as_they_are(read):
    assert read([2025, 2026])[1] == [[2025], [2026]]


@pytest.mark.parametrize("form", ["{} EUR", "EUR {}", "${}.00", "{}%", "{}kg", "{} mg/dL"])
def test_numbers_with_a_unit(read, form):
    assert read(map(form.format, AMOUNTS))[1] == [[amount] for amount in AMOUNTS]


def test_a_site_with_another_unit_is_refused(table):
    schema = load_task(table(["5%", "7%"])).schema
    with pytest.raises(FedcoupleError, match=r"site.csv, line 2, column 'c': '0.05' is not a number in %"):
        load_site(table(["0.05"], file="site"), schema)


@pytest.mark.parametrize(
    "names",
    [
        ["E11.9", "I10", "J45.0"],
        ["$0-$25k", "$25k-$50k", "$50k+"],
        ["0", "1", "2", "3+"],
        ["Android 8.1", "iOS 16.2"],
        ["1", "2", "1-", "2-"],
        ["36 months", "60 months"],
        ["2010-11", "2011-12", "2012-13"],
        ["", "EU", "NA"],
        sorted(f"{row}{seat}" for row in range(10, 30) for seat in "AB"),
    ],
)
def test_categories(read, names):
    column, features = read(names * 2)
    assert column.categories == tuple(names)
    assert features == np.eye(len(names)).tolist() * 2


def test_only_the_commonest_of_very_many_codes_get_a_feature(read):
    column, features = read(["rare"] + [f"C{code:03}" for code in range(100)] * 3)
    assert (len(column.categories), sum(features[0]), features[1][0]) == (100, 0, 1)


@pytest.mark.parametrize("gap", ["", "NaN", "?", "unknown", "#DIV/0!", "-999.0"])
def test_gaps_get_the_median_and_a_flag_if_they_are_common(read, gap):
    assert read([gap] + [1, 2, 90] * 10, gaps=-999)[1][:2] == [[2], [1]]
    assert read([gap] * 5 + [1, 2, 90], gaps=-999)[1][4:6] == [[2, 1], [1, 0]]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["not asked"] * 30 + AMOUNTS, "line 2, column 'c': 'not asked' is not a number"),
        (["9 USD", "9 USD"] + [f"{amount} EUR" for amount in AMOUNTS], "'9 USD' is not a number in EUR"),
        ([*DAYS, "2026-02-30"], "line 22, column 'c': '2026-02-30' is not a date"),
    ],
)
def test_text_among_numbers_or_dates_is_named(read, cells, message):
    with pytest.raises(FedcoupleError, match=message):
        read(cells)


@pytest.mark.parametrize(
    ("name", "cells", "kept"),
    [
        ("patient", range(1000, 1060), False),
        ("PatientID", [row**2 for row in range(20)], False),
        ("patient_id", [row // 3 for row in range(330)], False),
        ("case no.", [row**2 for row in range(60)], False),
        ("who", [f"person {row}" for row in range(30)], False),
        ("blank", [""] * 4, False),
        ("paid", [row**2 for row in range(20)], True),
        ("amount paid", [row**2 for row in range(60)], True),
        ("store_id", [1, 2, 3] * 20, True),
    ],
)
def test_identifiers_are_left_out(table, name, cells, kept):
    task = load_task(table(cells, name))
    assert [column.name for column in task.schema.columns] == [name] * kept + ["zero"]
    assert (f"{name}: left out" in "".join(task.notes)) != kept


def test_a_tables_only_column_is_no_identifier(csv):
    assert load_task(
        csv("x,label\n" + "".join(f"{row},{row // 30}\n" for row in range(60)))
    ).schema.shape == (1,)


def test_a_declared_kind_wins(read):
    assert read(range(60), numbers="C")[1][59] == [59]
    assert read(["<5", "<5", 7], numbers="c")[1] == [[7, 1], [7, 1], [7, 0]]
    assert read([8001, 3000], categories="c")[0].categories == ("3000", "8001")
    assert read(["a", "A"], categories="c")[1] == [[0, 1], [1, 0]]
    assert read([19700101, 19700103], dates="c")[1] == [[0], [2]]
    with pytest.raises(FedcoupleError, match="'c' in only one of"):
        read([1, 2], numbers="c", dates="c")
    with pytest.raises(FedcoupleError, match="the column 'd' is missing"):
        read([1, 2], numbers="d")


def test_without_detection_a_column_is_plain_numbers_or_categories(read):
    assert read(range(60), detect=False)[1][59] == [59]
    assert read(["2026-01", "2026-02"], detect=False)[0].categories == ("2026-01", "2026-02")
    assert read(["unknown", 5], detect=False)[0].categories == ("5", "unknown")
