from shardfeed._display import printable
from shardfeed.cli.output import show_table


def test_control_codes_are_shown_and_not_obeyed():
    assert printable("a\x1b[2Jb\rc\u202ed\n") == "a\\x1b[2Jb\\rc\\u202ed\n"


def test_markup_in_a_table_stays_text(capsys):
    show_table([{"[b]name": "[red]x[/red] :smile:"}, {"[b]name": 1234}])
    shown = capsys.readouterr().out
    assert all(text in shown for text in ["[b]name", "[red]x[/red] :smile:", "1,234"])
