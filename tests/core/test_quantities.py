import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunefleet import InputError
from tunefleet.core.quantities import (
    format_duration,
    parse_assignments,
    parse_duration,
    parse_shape,
)
from tunefleet.device.urls import DeviceUrl, parse_url


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("90s", 90),
        ("1h30m", 5400),
        (" 1H 30 min ", 5400),
        ("1.5m", 90),
        (".5h", 1800),
        (2.5, 2.5),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "0", "0s", "-5", "soon", "1h30", "1:30", "1,5m", "10ms", "nan", -1]
)
def test_unreadable_durations(text):
    with pytest.raises(InputError, match="such as 90"):
        parse_duration(text)


@given(st.integers(1, 10**7))
def test_durations_read_back(seconds):
    assert parse_duration(format_duration(seconds)) == seconds


@given(
    st.lists(st.integers(1, 10**6), min_size=1, max_size=6),
    st.sampled_from(["x", "X", ",", ", ", " x ", " ", "\N{MULTIPLICATION SIGN}"]),
    st.sampled_from(["{}", "[{}]", "({})", " [ {} ] ", "({},)"]),
)
def test_shapes(sizes, separator, frame):
    assert parse_shape(frame.format(separator.join(map(str, sizes)))) == tuple(sizes)
    assert parse_shape(sizes) == tuple(sizes)


@pytest.mark.parametrize("text", ["", "1x", "1xx3", "3..2", "-1x3", "Nx3", "1.5", "[1,3", [1.5]])
def test_unreadable_shapes(text):
    with pytest.raises(InputError, match="such as 1x3x224x224"):
        parse_shape(text)


def test_assignments():
    given = ["input:0 = 1x3", "b=dir/a=b.npy", "1x2", "b=dir/a=b.npy"]
    assert parse_assignments("-", given) == {"input:0": "1x3", "b": "dir/a=b.npy", "": "1x2"}
    with pytest.raises(InputError, match="--shape gives x two values"):
        parse_assignments("--shape", ["x=1", "x=2"])


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("local", ("local",)),
        ("tracker://lab:9191/pi-4", ("tracker", "lab", 9191, "pi-4")),
        ("TRACKER://lab/a%23b/", ("tracker", "lab", 9190, "a#b")),
        ("tracker://lab:1/", ("tracker", "lab", 1, "")),
        (" rpc://[::1]:9091 ", ("rpc", "::1", 9091, "")),
    ],
)
def test_urls(text, fields):
    assert parse_url(text) == DeviceUrl(*fields)


@pytest.mark.parametrize(
    "text", ["", "lab:9190", "ftp://lab", "rpc://", "rpc://a:b", "rpc://a:70000", "tracker://a/b c"]
)
def test_unreadable_urls(text):
    with pytest.raises(InputError, match="use local, ssh://"):
        parse_url(text)


@given(st.sampled_from(["", "rpc://", "tracker://[", "1", "[1,"]), st.text(max_size=12))
def test_any_text_is_read_or_refused(start, rest):
    for parse in (parse_duration, parse_shape, parse_url):
        try:
            assert parse(start + rest)
        except InputError as error:
            assert repr(start + rest) in str(error)
