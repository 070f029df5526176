import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcouple.errors import FedcoupleError
from fedcouple.tasks import limits, numerals
from fedcouple.tasks.loading import load_site, load_task, shared_task

CLEAN = "dose,town,label\n1.5,Bern,ill\n-2,Genève,well\n1200.25,Bern,well\n0,Bern,ill\n"
EXPECTED = [(0, [0, 1, 0]), (0, [1.5, 1, 0]), (1, [-2, 0, 1]), (1, [1200.25, 1, 0])]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
LINES = CLEAN.splitlines()

SAME = {
    "clean": CLEAN,
    "byte order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "semicolons and decimal commas": SEMICOLONS,
    "grouped with points": SEMICOLONS.replace("1200", "1.200"),
    "grouped with spaces": SEMICOLONS.replace("1200", "1\u202f200"),
    "grouped with commas": CLEAN.replace("1200.25", '"1,200.25"'),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n , ,\n"),
    "title": "sep=;\nTrial, spring;;\n" + SEMICOLONS,
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "delimiters after the rows only": CLEAN.replace("l\n", "l,,\n").replace("label,,", "label"),
    "space after a quote": CLEAN.replace("Bern", '"Bern" '),
    "brackets for minus": CLEAN.replace("-2", "(2)"),
    "rows without a label": CLEAN + "7,Chur,\n8,Chur,NA\n9,Chur,?\n",
    "repeated header": "\n".join([*LINES[:3], LINES[0], *LINES[3:]]),
    "row numbers": "\n".join(f"{number or ''},{line}" for number, line in enumerate(LINES)),
    "column order": "\n".join(",".join(line.split(",")[::-1]) for line in LINES),
    "typographic minus": CLEAN.replace("-", "−"),
    "split accent": CLEAN.replace("è", "e\u0300"),
}


@pytest.mark.parametrize("form", SAME)
def test_ways_of_saving_one_table(csv, rows, form):
    task = load_task(csv(SAME[form]))
    assert task.schema.classes == ("ill", "well")
    assert [(c.name, c.categories) for c in task.schema.columns] == [
        ("dose", ()),
        ("town", ("Bern", "Genève")),
    ]
    assert rows(task.train, task.test) == EXPECTED


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-2", "$2", r"line 3, column 'dose': '\$2' is not a number.*data.gaps"),
        ("-2", "1e39", "line 3, column 'dose': '1e39' is too large"),
        ("-2", '"2,5"', "line 3, column 'dose': '2,5' does not use the file's decimal mark"),
        ("Bern,well", '"Be\nrn",well\n1,2', "line 6: 2 cells"),
        ("-2", "2,5", "line 3: 4 cells, but the header names 3"),
        ("-2,", "", "line 3: 2 cells"),
        ("-2", '"2', "quote on or after line 3 is never closed"),
        ("Bern,ill", '",ill', "line 2: a stray quote joins the rows up to line 5"),
        ("Genève,well\n1200.25,Bern", '"big,well\n1200.25,12"', "line 3: a stray quote"),
        ("Genève,well", '"Genève, GE",well\n"1,5",well', "line 4: 2 cells"),
        ("Genève,well", "Genève,Ill", "line 3, column 'label': 'Ill' differs from 'ill'"),
        ("Genève", "Bern.", "line 3, column 'town': 'Bern.' differs from 'Bern'"),
        ("label", "state", "set data.label.*'dose', 'town', 'state'"),
        ("town", "dose", "two columns are named 'dose'"),
        ("town", "", "column 2 has values but no name"),
        ("well", "ill", "at least two classes"),
        (CLEAN, LINES[0], "no rows under the header"),
        (CLEAN, "", "is empty"),
    ],
)
def test_faults_are_located(csv, old, new, message):
    with pytest.raises(FedcoupleError, match=rf"set\.csv.*{message}"):
        load_task(csv(CLEAN.replace(old, new)))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_refused(csv, encoding):
    with pytest.raises(FedcoupleError, match="not UTF-8"):
        load_task(csv(CLEAN, encoding=encoding))


@pytest.mark.parametrize(
    ("text", "options", "name"),
    [
        ("dose, mg;label\n1,5;a\n2,5;b\n", {}, "dose, mg"),
        ("dose; mg,label\n1.5,a\n2.5,b\n", {}, "dose; mg"),
        ('"dose, mg"\t"label"\n1.5\ta\n\n2.5\tb\n', {}, "dose, mg"),
        ("dose:label\n1.5:a\n2.5:b\n", {"separator": ":"}, "dose"),
    ],
)
def test_a_name_may_hold_another_separator(csv, rows, text, options, name):
    task = load_task(csv(text, **options))
    assert (task.schema.columns[0].name, rows(task.train, task.test)) == (name, [(0, [1.5]), (1, [2.5])])


def test_an_ambiguous_number_needs_the_decimal_setting(csv, rows, data):
    path = csv("dose;label\n1,250;a\n1,250;a\n7;b\n7;b\n").path
    with pytest.raises(FedcoupleError, match=r"line 2.*could be 1250 or 1\.25; set data\.decimal"):
        load_task(data(path))
    for mark, value in ((",", 1.25), (".", 1250)):
        task = load_task(data(path, decimal=mark))
        assert rows(task.train, task.test)[0] == (0, [value])


def test_columns_with_different_decimal_marks_are_refused(csv):
    with pytest.raises(FedcoupleError, match=r"'a' has '0.5', but .*'b' has '1,2'; set data\.decimal"):
        load_task(csv("a;b;label\n0.5;1,2;x\n1;3;y\n"))


def test_labels_must_be_classes(csv):
    with pytest.raises(FedcoupleError, match="must be classes, not measurements"):
        load_task(csv("x,label\n" + "".join(f"1,{row / 7}\n" for row in range(30))))


def test_a_note_over_several_lines_is_one_cell(csv):
    task = load_task(csv('x,note,label\n1,"tired, pale\nand ""cold""",a\n2,,b\n', ignore="note"))
    assert len(task.train) + len(task.test) == 2


def test_how_a_table_was_read_is_shown_once_even_from_the_cache(csv, caplog):
    settings = csv(CLEAN + ",Bern,ill\n3,Bern,NA\n1199.75,Bern,Total\n")
    load_task(settings)
    assert shared_task(settings) is shared_task(settings)
    assert [message.splitlines() for message in caplog.messages] == [
        [
            f"Read 6 rows of {settings.path}",
            "  label: the classes ill, Total, well",
            "  dose: numbers, 1 gap filled with the median and flagged",
            "  town: 2 categories",
            "  Left out 1 row with no label ('NA'), from line 7",
            "  Classes with one row only, from line 8: 'Total'",
        ]
    ]


@pytest.mark.parametrize(
    ("options", "classes"),
    [
        ({}, ("-", "None", "unknown")),
        ({"gaps": "Unknown"}, ("-", "None")),
        ({"categories": "label"}, ("-", "NA", "None", "unknown")),
        ({"detect": False}, ("-", "NA", "None", "unknown")),
    ],
)
def test_which_labels_are_gaps(csv, options, classes):
    assert load_task(csv("x,label\n1,-\n2,None\n3,unknown\n4,NA\n", **options)).schema.classes == classes


def test_a_terminal_escape_stays_text(csv, caplog):
    settings = csv("\x1b[2Jx,label\n" + "1,\x1b[31mred\n2,b\n" * 2)
    schema = shared_task(settings).schema
    assert schema.classes == (r"\x1b[31mred", "b")
    assert load_site(settings, schema).labels.tolist() == [0, 1, 0, 1]
    assert r"\x1b[2Jx: numbers" in caplog.messages[0]
    assert "\x1b" not in "".join(caplog.messages)


def test_numeric_labels_are_ordered_by_value(csv):
    assert load_task(csv("x,label\n" + "1,10\n2,2.0\n3,02\n4,-1\n" * 2)).schema.classes == ("-1", "2", "10")


def test_a_test_file_is_scaled_like_the_training_file(csv):
    task = load_task(csv("x,label\n1,a\n1,a\n5,b\n5,b\n", test_path=csv("label,x\nb,7\n", "test").path))
    assert (len(task.train), task.test.labels.tolist()) == (4, [1])
    assert task.schema.features(task.test.inputs).tolist() == [[2]]


def test_a_site_is_mapped_onto_the_schema(csv):
    schema = load_task(csv(CLEAN.replace("label", "state"), label="state")).schema
    site = load_site(csv("State;Note;TOWN;Dose\nWell;x;genève;0,5\nWell;y;Bern;3\n", "site"), schema)
    assert site.labels.tolist() == [1, 1]
    assert site.inputs.tolist() == [[0.5, 0, 1], [3, 1, 0]]


def test_a_sites_gaps_and_new_categories_are_read_by_the_servers_values(csv, caplog):
    schema = load_task(csv(CLEAN)).schema
    site = load_site(csv("dose,town,label\n,Bern,ill\n9,Chur,ill\n9,,ill\n", "site"), schema)
    assert site.inputs.tolist() == [[0.75, 1, 0], [9, 0, 0], [9, 0, 0]]
    assert "town: 2 categories, 2 rows in none of them" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "dose,town,label\n\n1,Bern,gone\n",
            "line 3, column 'label': unknown class 'gone'; the task has ill, well",
        ),
        ("dose,town,label\n1,BE,ill\n", "line 2, column 'town': unknown category 'BE'"),
        ("town,label\nBern,ill\n", "the column 'dose' is missing"),
    ],
)
def test_a_site_that_does_not_fit(csv, text, message):
    with pytest.raises(FedcoupleError, match=rf"site\.csv.*{message}"):
        load_site(csv(text, "site"), load_task(csv(CLEAN)).schema)


@pytest.mark.parametrize(("limit", "unit"), [("MAX_CSV_BYTES", "bytes"), ("MAX_CSV_CELLS", "cells")])
def test_limits(csv, monkeypatch, limit, unit):
    monkeypatch.setattr(limits, limit, 5)
    with pytest.raises(FedcoupleError, match=f"{unit} exceed the limit of 5"):
        load_task(csv(CLEAN))


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(
    cents=st.lists(st.integers(-(10**12), 10**12), min_size=1, max_size=4),
    marks=st.sampled_from([(".", ""), (".", ","), (".", "'"), (",", ""), (",", "."), (",", "\u00a0")]),
)
def test_formatted_numbers_are_read_back(cents, marks):
    decimal, group = marks
    texts = [f"{amount / 100:,.2f}".translate({ord("."): decimal, ord(","): group}) for amount in cents]
    values = numerals.parse(np.array(texts, object), decimal)
    assert values.tolist() == pytest.approx([amount / 100 for amount in cents], rel=1e-15)
