import csv
import gzip
import io
import json
import time
import zipfile

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drgrpo.config.data import DatasetConfig
from drgrpo.data import Problem, limits, read_problems
from drgrpo.errors import UserError

ROWS = [
    {"question": 'Zoë has 3 "big" pears, and buys 4; how many?', "answer": 7},
    {"question": "Half of -7?\nGive a decimal.", "answer": -3.5},
    {"question": "What is 540 * 2?", "answer": 1080},
]
PROBLEMS = [Problem(row["question"], row["answer"]) for row in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("question", "answer"), answers=("7", "-3.5", "1080")):
    text = io.StringIO()
    rows = zip((row["question"] for row in ROWS), answers, strict=True)
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def run(name, content, **settings):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_problems(path, DatasetConfig(**settings))

    return run


@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", table()), ("a.jsonl", LINES)], ids=["csv", "jsonl"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]
)
def test_encoding_and_line_endings_do_not_matter(read, name, text, newline, encoding):
    assert read(name, text.replace("\n", newline).encode(encoding)) == PROBLEMS


SAVED = {
    "tabs.tsv": table("\t"),
    "tabs.txt": table("\t"),
    "semicolons.csv": table(";"),
    "decimal-comma.csv": table(";", answers=("7", "-3,5", "1.080")),
    "currency.csv": table(";", answers=("7,00 €", "-3,50 €", "1\xa0080,00 €")),
    "formatted.csv": table(answers=("7.00", "−3.50", "1,080")),
    "exponents.csv": table(answers=("\uff17", "-3.50E+00", "1.08E+03")),
    "header.CSV": table(header=(" Problem ", "Final Answer")),
    "title.csv": "Quiz: question, and more\n,\n\n" + table() + ",\n\n",
    "excel.csv": "sep=;\n" + table(";"),
    "fenced.csv": f"```csv\n{table()}```\n",
    "fenced.jsonl": f"```json\n{LINES}```\n",
    "index.csv": pd.DataFrame(ROWS).to_csv(),
    "spaces.csv": table().replace("What is", "What\xa0is"),
    "solutions.csv": table(
        header=("prompt", "solution"), answers=("3+4\n#### 7", r"\boxed{-3.5}", "#### 1,080")
    ),
    "comments.jsonl": "# made by a script\n" + LINES.replace("\n", "\n\n"),
    "lines.json": LINES,
    "array.jsonl": json.dumps(ROWS, indent=2),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pandas.json": pd.DataFrame(ROWS).to_json(),
    "columns.json": json.dumps(pd.DataFrame(ROWS).to_dict("list")),
    "chat.json": json.dumps(
        [
            {"prompt": [{"role": "user", "content": p.question}], "answer": p.answer}
            for p in PROBLEMS
        ]
    ),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "packed.CSV.GZ": gzip.compress(table(";").encode("utf-16")),
    "comma-in-name.csv": table(";", ("question", "answer", "price, EUR")),
    "semicolon-in-name.csv": table(",", ("question", "answer", "a;b")),
    "typed.parquet": pd.DataFrame(ROWS).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_problems(read, name):
    assert read(name, SAVED[name]) == PROBLEMS


def test_joined_files_repeat_their_header(read):
    assert read("a.csv", table().encode("utf-8-sig") * 2) == PROBLEMS * 2


def test_plain_tsv_keeps_its_quotation_marks(read):
    assert read("a.tsv", 'question\tanswer\n"Six" plus 1?\t7') == [Problem('"Six" plus 1?', "7")]


@pytest.mark.parametrize(
    "answer", ["0110", "NA", "None", "1,2,3", "12345678901234567890123456789012"]
)
def test_answers_that_only_look_like_something_else_are_kept(read, answer):
    assert read("a.csv", f'question,answer\nq,"{answer}"')[0].answer == answer


def test_columns_can_be_named_and_the_rest_are_kept(read):
    line = json.dumps({"Task": "q", "Gold": 4, "solution": "long", "terms": [1, 3]})
    (problem,) = read("a.jsonl", line, question_column="task", answer_column="Gold")
    assert problem == Problem("q", "4")
    assert problem.extra == json.loads(line)


def test_an_answer_column_outranks_a_solution(read):
    assert read("a.csv", "problem,solution,answer\nq,long,4") == [Problem("q", "4")]


@pytest.mark.parametrize(("mark", "answer"), [(".", "1.08"), (",", "1080")])
def test_the_decimal_mark_settles_an_ambiguous_number(read, mark, answer):
    assert read("a.csv", "question;answer\nq;1.080", decimal_mark=mark)[0].answer == answer


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("encoding", "question"),
    [
        ("cp1250", "Ile jabłek ma Łukasz, jeśli kupił pięć?"),
        ("cp1250", "Kolik jablek má Jiří, když koupí čtyři?"),
        ("cp1251", "Сколько?"),
        ("cp1252", "How many piñatas?"),  # which looks like cp1250
        ("cp1254", "Ayşe'nin kaç elması var?"),  # noqa: RUF001
        ("gb18030", "小明有几个苹果"),
    ],
)
def test_a_doubtful_code_page_must_be_named(read, suffix, encoding, question):
    text = {"csv": 'question,answer\n"%s",4', "jsonl": '\n{"question": "%s", "answer": 4}'}[suffix]
    saved = f"a.{suffix}", (text % question).encode(encoding)
    with pytest.raises(UserError, match=f"line 2: .*dataset.encoding .*{encoding}"):
        read(*saved)
    assert read(*saved, encoding=encoding) == [Problem(question, "4")]


@pytest.mark.parametrize("rows", [1, 30])
def test_a_stray_byte_garbles_no_other_line(read, rows):
    sound = "question,answer\n" + "Un café à 3 €?,4\n" * rows
    with pytest.raises(UserError, match=f"line {rows + 2}: not UTF-8"):
        read("a.csv", sound.encode() + b"It\x92s,4\n")


def test_a_named_encoding_is_used(read):
    content = ("question,answer\n" + "Сколько?,4").encode("koi8-r")
    assert read("a.csv", content, encoding="koi8-r") == [Problem("Сколько?", "4")]
    with pytest.raises(UserError, match=r"a\.csv is not text .*dataset\.encoding"):
        read("a.csv", content, encoding="utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_named_encoding_leaves_a_unicode_file_alone(read, encoding):
    assert read("a.csv", table().encode(encoding), encoding="cp1250") == PROBLEMS


def test_a_workbook_is_refused(tmp_path):
    with zipfile.ZipFile("a.xlsx", "w", zipfile.ZIP_DEFLATED) as workbook:
        workbook.writestr("xl/sheet1.xml", table())
    with pytest.raises(UserError, match="save it as CSV"):
        read_problems("a.xlsx")


@pytest.mark.parametrize("question", ["¿Cuántos años?", "It costs £3", "3 × 4 ÷ 2", "Größe für"])
def test_western_text_is_read(read, question):
    assert read("a.csv", f"question,answer\n{question},4".encode("cp1252"))[0].question == question


def test_an_unknown_encoding_is_refused_as_a_setting():
    with pytest.raises(ValueError, match="no such encoding"):
        DatasetConfig(encoding="polish")


@pytest.mark.parametrize("delimiter", "\t,;")
def test_a_table_with_no_header_names_the_setting_that_reads_it(read, delimiter):
    text = table(delimiter).partition("\n")[2]
    with pytest.raises(UserError, match=r"dataset\.header=false"):
        read("a.tsv", text)
    assert read("a.tsv", "\n" + text, header=False) == PROBLEMS


@pytest.mark.parametrize(
    "answer", ["(3,4)", "(-1.5,2)", "(1,2,3)", "[0,1)", "(x)", "20%", "-12.5 %", "1/2", "2:30"]
)
def test_an_answer_is_the_same_in_csv_and_json_lines(read, answer):
    line = json.dumps({"question": "q", "answer": answer})
    assert read("a.jsonl", line) == read("a.csv", f'question,answer\nq,"{answer}"')
    assert read("a.jsonl", line)[0].answer == answer


def test_a_percentage_with_a_decimal_comma_keeps_its_sign(read):
    assert read("a.csv", "question;answer\nq;12,5%")[0].answer == "12.5%"


def test_a_nested_column_can_be_named(read):
    line = json.dumps({"task": {"text": "q", "gold": 4}})
    settings = {"question_column": "task.text", "answer_column": "task.gold"}
    assert read("a.jsonl", line, **settings) == [Problem("q", "4")]


@pytest.mark.parametrize(
    "latex",
    [
        r"3 \times 4",
        r"\frac{1}{2}",
        r"\boxed{4}",
        r"\text{cm}",
        r"2\theta",
        r"\\left(1\right)",
        r"a \neq b",
        r"$\tan x$",
        r"x \to 0",
        r"\sqrt{2}",
        r"\underline{2}",
        *(r"$a \ne b$", r"$a\neq b$", r"Find \nabla f", r"$\tau$", r"$x\to 0$", r"$\nu = 2$"),
        *(r"x \notin A", r"\tfrac{1}{2}", r"\triangle ABC", r"\textbf{a}", r"$\tan(x)$", r"\rho"),
    ],
)
def test_latex_with_single_backslashes_is_refused_in_json(read, latex):
    row = f'{{"question": "{latex}", "answer": 1}}'
    for name, text in [("a.jsonl", GOOD + row), ("a.json", f"[{GOOD},{row}]")]:
        with pytest.raises(UserError, match=r"line 2: .*backslash twice"):
            read(name, text)
    assert read("a.json", json.dumps({"question": latex, "answer": 1})) == [Problem(latex, "1")]


@pytest.mark.parametrize(
    "question",
    [
        *("d) $5\ne) $6", "Given\nu = 3", "if a:\n\text = b", "cat\tan\tox", "a\nequal", "a\\\nb"),
        *("[asy]\nmid[k] = (A + B) / 2;", "Let $x = 1$ and\ne = $y$", "eq\neq = 1"),
        *("$$\nu = 3\n$$", "$x +\ne^x$", "Given $a$ \nu = $3$", "\\[\nu + v\n\\]", "a\rnext"),
        *("It is $5\nnot $6", "name\ttimes", "from \tto"),
    ],
)
def test_real_tabs_and_line_ends_are_no_latex(read, question):
    assert read("a.json", json.dumps({"question": question, "answer": 1}))[0].question == question


GOOD = '{"question": "q", "answer": 1}\n'
REFUSED = [
    ("a.csv", "question;answer\nq;1\nr;1.080", r"line 3: .*1\.080.*dataset\.decimal_mark"),
    ("a.tsv", "question\tanswer\nq\t3,5", r"line 2: .*dataset\.decimal_mark"),
    ("a.csv", 'question,answer\n"two\nlines",1\nq,1,080', "line 4: .*no header"),
    ("a.csv", 'question,answer\n"open,1\nq,2', "line 2: .*close each quoted cell"),
    ("a.csv", "question,answer\nq", "line 2: the answer is empty"),
    ("a.csv", "question,answer\nq,#DIV/0!", "line 2: .*spreadsheet error"),
    ("a.csv", "question,answer\nq,(7)", "line 2: .*negative"),
    ("a.csv", 'question,answer\nq,"($1,080.50)"', "line 2: .*be negative"),
    ("a.csv", "question;answer\nq;(3,5)", "line 2: .*space after its comma"),
    ("a.csv", "question,answer\nq,1\nTotal,1\n", "line 3: .*totals"),
    ("a.jsonl.gz", SAVED["packed.jsonl.gz"][:-20], "cannot read .*ended before"),
    ("a.jsonl.gz", GOOD, "Not a gzipped file"),
    ("a.csv", "question,prompt,answer\nq,p,1", r"line 1: .*dataset\.question_column"),
    ("a.csv", "question,answer,answer\nq,1,2", r"line 1: .*dataset\.answer_column"),
    ("a.csv", "task;gold\nq;1", r"line 1: .*\['task', 'gold'\].*_column"),
    ("a.csv", "question,answer\n", "holds no problems"),
    ("a.csv", "", "holds no problems"),
    (
        "a.csv",
        "Aufgaben;\nFrage;Antwort\n1+1?;2\n",
        "line 2: no question column in ..Frage",
    ),
    ("a.jsonl", GOOD + '{"question": "q", "answer": 1\n' + GOOD, "line 2: not valid JSON"),
    ("a.jsonl", GOOD + '\n{"question": "q", "answer": NaN}', "line 3: the answer is empty"),
    ("a.jsonl", GOOD + '{"question": "q", "solution": 1}', "line 2: no answer column"),
    ("a.jsonl", '{"question": "q", "answer": 1, "answer": 2}', "line 1: .*repeats"),
    ("a.jsonl", '{"question": "q", "answer": [1, 2]}', "line 1: the answer is a list"),
    ("a.jsonl", r'{"question": "\ud83d", "answer": 1}', "line 1: .*surrogate"),
    ("a.json", f"[{GOOD}, 5]", "item 2: expected an object"),
    ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several tables"),
    ("a.parquet", SAVED["typed.parquet"][:-20], "not a whole Parquet file"),
]


@pytest.mark.parametrize(("name", "content", "cause"), REFUSED, ids=[case[2] for case in REFUSED])
def test_a_doubtful_file_is_refused_in_one_line_with_its_place(read, name, content, cause):
    with pytest.raises(UserError, match=cause) as caught:
        read(name, content)
    assert name in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_column_that_the_settings_name_in_vain_is_quoted(tmp_path):
    (tmp_path / "a.csv").write_text("Frage,answer\n1+1?,2\n")
    with pytest.raises(UserError, match=r"column 'Frag' in .*check dataset\.question_column"):
        read_problems(tmp_path / "a.csv", DatasetConfig(question_column="Frag"))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"cannot read .*gone\.csv"):
        read_problems(tmp_path / "gone.csv")


def test_size_limits(read, tmp_path, monkeypatch):
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(limits.MAX_BYTES + 1)  # sparse
    with pytest.raises(UserError, match="limit of 512 MiB"):
        read_problems(tmp_path / "huge.jsonl")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="more than the limit"):
        patch.setattr(limits, "MAX_BYTES", 1000)
        read("small.jsonl.gz", gzip.compress(GOOD.encode() * 100))
    monkeypatch.setattr(limits, "MAX_PROBLEMS", 2)
    for name in ("lines.json", "tabs.tsv", "typed.parquet"):
        with pytest.raises(UserError, match="limit of 2 problems"):
            read(name, SAVED[name])


@given(
    st.lists(st.text('ab ,;\t"|\n\u2028é', min_size=1).filter(str.strip), min_size=1),
    st.sampled_from(",;\t"),
)
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, questions, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = [("answer", "question"), *enumerate(questions)]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert read_problems(path) == [Problem(q.strip(), n) for n, q in enumerate(questions)]


@given(
    st.lists(st.sampled_from([*'{}[]":,;\n\0 1', '"question"', '"answer"', "question,answer\n"])),
    st.sampled_from(["csv", "json"]),
)
def test_any_text_gives_whole_problems_or_a_user_error(tmp_path_factory, pieces, suffix):
    path = tmp_path_factory.getbasetemp() / f"noise.{suffix}"
    path.write_text("".join(pieces))
    try:
        assert all(problem.question and problem.answer for problem in read_problems(path))
    except UserError as error:
        assert path.name in str(error)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("column", ["question", "answer"])
def test_a_text_of_ten_megabytes_is_refused_quickly(read, suffix, column):
    frame = pd.DataFrame([{"question": "q", "answer": "1"} | {column: "1 + " * 2_500_000}])
    save = {"csv": frame.to_csv, "parquet": frame.to_parquet}.get(suffix)
    content = save() if save else frame.to_json(orient="records", lines=True)
    started = time.process_time()
    with pytest.raises(UserError, match=r"(line|row) [12]: .*limit"):
        read(f"a.{suffix}", content)
    assert time.process_time() - started < 3
