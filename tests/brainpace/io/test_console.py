import io
from contextlib import redirect_stderr, redirect_stdout

import pandas as pd

from brainpace.errors import format_as_flags
from brainpace.io import console


def test_console_writes_to_redirected_streams_in_a_notebook(monkeypatch):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as status:
        for item in console.track_progress(["[red]first\x1b"], "Items", 1):
            console.print_status(item)
            console.print_table(pd.DataFrame({"name": [item]}), "Title")
    assert status.getvalue() == "[red]first?\n"
    assert "Title" in output.getvalue() and "[red]first?" in output.getvalue()


def test_console_escapes_characters_that_the_stream_cannot_encode():
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as stream:
        console.print_table(pd.DataFrame({"site": ["Zürich"]}), "Genève")
    assert rb"Z\xfcrich" in stream.buffer.getvalue() and rb"Gen\xe8ve" in stream.buffer.getvalue()


def test_format_messages_applies_to_both_streams_until_exit(capsys):
    with console.format_messages(format_as_flags):
        console.print_status("Set `folds`.")
        console.print_output("Set `seed=1`.")
    console.print_output("Set `seed=1`.")
    assert capsys.readouterr() == ("Set --seed 1.\nSet `seed=1`.\n", "Set --folds.\n")
