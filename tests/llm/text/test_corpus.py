import bz2
import gzip
import json
import lzma

import numpy as np
import pyarrow.parquet
import pytest
import zstandard

import numfmt as nf
from numfmt.llm.stored import StoredModel
from numfmt.llm.text.corpus import Corpus
from numfmt.llm.text.windows import text_windows
from tests.llm.tiny import save_model

DOCUMENTS = ["a bad\ncafé", 'a "b", c'] * 3
RECORDS = [{"id": 1, "text": each} for each in DOCUMENTS]
LINES = "".join(json.dumps(each, ensure_ascii=False) + "\n\n" for each in RECORDS)
CONTENTS = {
    "a.txt": "\n\n".join(DOCUMENTS),
    "a.JSONL": LINES,
    "lines.json": LINES,
    "a.json": json.dumps(RECORDS, indent=1, ensure_ascii=False),
    "strings.json": "\n " + json.dumps(DOCUMENTS),
    "a.csv": "id,text\n" + '1,"a bad\ncafé"\n1,"a ""b"", c"\n' * 3,
}
PACKERS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
PACKERS[".zst"] = zstandard.compress
CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
TEMPLATE = """{{ bos_token }}{% for m in messages %}
  {% generation %}<{{ m.role }}>{{ m.content }}{% endgeneration %}
{% endfor %}{% if add_generation_prompt %}!{% endif %}"""


def read(*fields):
    return "".join(Corpus(*fields).pieces())


@pytest.mark.parametrize("name", CONTENTS)
def test_every_form_gives_the_same_text(name, tmp_path):
    as_on_windows = CONTENTS[name].replace("\n", "\r\n").encode("utf-8-sig")
    for suffix, pack in PACKERS.items():
        for content in CONTENTS[name].encode(), as_on_windows:
            (tmp_path / (name + suffix)).write_bytes(pack(content))
            assert read(tmp_path / (name + suffix)) == CONTENTS["a.txt"]


def test_a_zstandard_file_of_several_frames_is_read_whole(tmp_path):
    (tmp_path / "a.txt.zst").write_bytes(zstandard.compress(b"one ") + zstandard.compress(b"two"))
    assert read(tmp_path / "a.txt.zst") == "one two"


def test_a_line_may_hold_nan_as_python_writes_it(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"score": float("nan"), "text": "a"}))
    assert read(tmp_path / "a.jsonl") == "a"


def test_records_give_the_tokens_of_their_text(tmp_path):
    tokenizer = nf.llm.load_tokenizer(save_model(tmp_path))
    table = pyarrow.table({"text": ["b"] * 7, "body": [None, *DOCUMENTS]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    found = text_windows(Corpus(tmp_path / "a.parquet", "body"), tokenizer, 2, 8, spare=99)
    expected = tokenizer.encode(CONTENTS["a.txt"]).ids
    np.testing.assert_array_equal(found.reshape(-1), expected[: len(expected) // 8 * 8])


@pytest.mark.parametrize("file", ["tokenizer_config.json", "chat_template.jinja"])
def test_a_conversation_goes_through_the_models_template(file, tmp_path):
    settings = {"bos_token": {"content": "^"}, "chat_template": TEMPLATE * (file[0] == "t")}
    (tmp_path / file).write_text(TEMPLATE)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    sharegpt = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    records = [{"messages": CHAT}, {"conversations": sharegpt}, CHAT]
    (tmp_path / "a.json").write_text(json.dumps(records))
    assert read(tmp_path / "a.json", None, StoredModel(tmp_path)) == "\n\n".join(
        ["^<user>a<assistant>b"] * 3
    )


def test_a_model_with_no_template_or_one_that_refuses(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"messages": CHAT}))
    with pytest.warns(UserWarning, match="no chat template"):
        assert read(path, None, StoredModel(tmp_path)) == "a\nb"
    for template, cause in [
        ("{{ raise_exception('no system turn') }}", "line 1 gives no text .no system turn"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "the chat template of"),
    ]:
        (tmp_path / "chat_template.jinja").write_text(template)
        with pytest.raises(ValueError, match=cause):
            read(path, None, StoredModel(tmp_path))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'"a"\n\n{"body": "a"}', "line 3 has no field 'text'; --field .* 'body'"),
        ("a.jsonl", b'{"text": 5}', "line 1 holds neither"),
        ("a.jsonl", b'"a"\na', "line 2 is not JSON"),
        ("a.jsonl", b'{"messages": [{"content": "a"}]}', "message in line 1 has no 'role'"),
        ("a.json", b'[{"text": "a"}, ', "EOF"),
        ("a.txt.gz", gzip.compress(b"abc" * 99, mtime=0)[:-9], "ended before"),
        ("a.zip", b"PK", "is an archive"),
        ("a.parquet", b"PAR1", "Parquet"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
    ],
)
def test_a_fault_is_named(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read(tmp_path / name)


ROWS = ["a, b; c", 'say "no"', "two\nlines"]
TABLES = {
    "semicolons.csv": 'id;text\n1;"a, b; c"\n2;"say ""no"""\n3;"two\nlines"\n',
    "tabs.csv": 'id\ttext\n1\ta, b; c\n2\t"say ""no"""\n3\t"two\nlines"\n',
    "commas.tsv": 'text,id\n"a, b; c",1\nsay "no",2\n"two\nlines",3\n',
    "spaced.csv": 'ID, TEXT \n1, "a, b; c"\n2, "say ""no"""\n3, "two\nlines"\n',
    "titled.csv": 'Report,\n\nid,text\n1,"a, b; c"\n,\n2,say "no"\n3,"two\nlines"\nTotal,\n',
    "declared.csv": 'sep=;\n"id";"text"\n1;"a, b; c"\n2;say "no"\n3;"two\nlines"\n',
    "column.csv": '\nText\na, b; c\n  \n"say ""no"""\n"two\nlines"',
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_as_spreadsheets_save_them(name, tmp_path):
    (tmp_path / name).write_bytes(TABLES[name].replace("\n", "\r\n").encode("utf-8-sig"))
    assert read(tmp_path / name) == "\n\n".join(ROWS)


@pytest.mark.parametrize(
    "texts",
    [
        ['"open', "b", "c"],
        ['"', "b", "c"],
        ['"open', "b", 'a nail of 5"'],
        ['"No," she said', 'a 5" nail', '"c'],
    ],
)
def test_a_lone_quote_merges_no_rows(texts, tmp_path):
    rows = "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))
    (tmp_path / "a.tsv").write_text("id\ttext\n" + rows)
    assert read(tmp_path / "a.tsv") == "\n\n".join(texts)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,text\n1,a\n2,b, and c\n", "line 3 has 3 cells, but the header, 'id,text', has 2"),
        ("My report\ntext\na\n", "starts with 'My report', and line 2 looks like its header"),
        ("kind,body\ntext,a\n", "starts with 'kind,body'.*--field"),
        ("id,body\n1,a\n", "has no field 'text'; --field picks one of: 'id', 'body'"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(content, cause, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(ValueError, match=cause):
        read(tmp_path / "a.csv")
