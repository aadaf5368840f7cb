import pytest

from helpers.errors import expect_error


def test_prints_the_matching_line_without_folders_or_addresses(capsys):
    with expect_error(ValueError, "bad"):
        raise ValueError(
            "first\nbad <f at 0x7f3a> in /home/me/run/file.py at ./opt_state/1/1\nlast"
        )
    assert capsys.readouterr().out == "ValueError: bad <f> in .../file.py at ./opt_state/1/1\n"


def test_shows_several_lines_and_marks_what_it_leaves_out(capsys):
    with expect_error(ValueError, "bad", lines=2, also="cure"):
        raise ValueError("bad value\n\nin argument x\nnoise\nthe cure is y\nmore noise")
    assert capsys.readouterr().out == "ValueError: bad value\nin argument x\n...\nthe cure is y\n"


def test_a_long_link_is_not_split(capsys):
    link = "https://example.org/" + "errors." * 15
    with expect_error(ValueError, "See"):
        raise ValueError(f"See ({link})")
    assert "errors." * 15 in capsys.readouterr().out


def test_every_pattern_must_be_found():
    with pytest.raises(AssertionError, match="cure"), expect_error(ValueError, "bad", also="cure"):
        raise ValueError("bad")


def test_no_error_other_words_and_another_type_all_fail():
    with pytest.raises(AssertionError, match="raised nothing"), expect_error(ValueError, "bad"):
        pass
    with pytest.raises(AssertionError, match="to say 'bad'"), expect_error(ValueError, "bad"):
        raise ValueError("fine")
    with pytest.raises(KeyError), expect_error(ValueError, "bad"):
        raise KeyError("bad")
