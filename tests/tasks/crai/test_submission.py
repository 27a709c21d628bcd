import zipfile

import pytest

import tellback
from support.data import CRAI_HEADER, write_crai
from tellback import InputError

ROWS = ["img_001_v1\t1\t1\t0.6\t1\t0\t0.82", "img_001_v2\t0\t0\t0\t0\t1\t-0.1"]
VALID = "\n".join([CRAI_HEADER, *ROWS])


@pytest.fixture
def export(tmp_path):
    root = write_crai(tmp_path / "crai", "test", photos=[1], gold=False)

    def export_text(text, name="mine.tsv", **settings):
        if name.endswith(".tsv"):
            (tmp_path / name).write_text(text)
        else:
            with zipfile.ZipFile(tmp_path / "mine.zip", "w") as archive:
                archive.writestr(name.removesuffix(".zip"), text)
            name = "mine.zip"
        return tellback.export(tmp_path / name, data=root, split="test", **settings)

    return export_text


def test_a_valid_file_passes_with_a_warning_about_tiers(export):
    for name in ("mine.tsv", "predictions.tsv.zip"):
        result = export(VALID, name)
        assert (result["n"], result["files"]) == (2, {})
        assert "CS is off its five tiers for 1 item" in result["notes"][1]


def test_snapping_recomputes_the_composite_and_zips_the_table(export, tmp_path):
    export(VALID.replace("\t", ";").replace(".", ","), output_path=tmp_path / "out", snap_cs=True)
    written = (tmp_path / "out/predictions.tsv").read_text()
    assert written.split("\n")[:2] == [CRAI_HEADER, "img_001_v1\t1\t1\t0.5\t1\t0\t0.8000"]
    with zipfile.ZipFile(tmp_path / "out/predictions.zip") as archive:
        assert {n: archive.read(n).decode() for n in archive.namelist()} == {
            "predictions.tsv": written
        }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (ROWS[1], "", r"\b1 id.*missing: img_001_v2"),
        (ROWS[1], ROWS[0], "duplicate id"),
        ("img_001_v2", "img_1_v2", "img_NNN_vN: img_1_v2"),
        ("img_001_v2", "img_009_v2", "split: img_009_v2"),
        ("0.6", "1.2", r"line 2.*CRAI_CS.*1\.2"),
        ("0.6", "nan", "line 2: .*decimal"),
        ("0.6", "0,6", "line 2: .*decimal"),
        ("0.82", "0.84", r"formula.*0\.82"),
        ("CRAI_HP", "HP", "crai_hp"),
        ("CRAI_HP", "crai_hp", "line 1.*header"),
    ],
)
def test_each_broken_rule_is_an_error(export, old, new, message):
    with pytest.raises(InputError, match=f"mine.zip.*{message}"):
        export(VALID.replace(old, new), "predictions.tsv.zip")


def test_the_table_must_be_at_the_top_of_the_archive(export):
    with pytest.raises(InputError, match="at its top"):
        export(VALID, "folder/predictions.tsv.zip")
