"""The scripts in examples/ do what they say."""

import pytest


@pytest.mark.filterwarnings("ignore:::skfolio", "ignore:::cvxpy")
def test_demo(tmp_path):
    pytest.importorskip("skfolio")
    from examples import demo

    gaps = demo.main(["--output", str(tmp_path / "demo.png")])
    assert 0 < 10 * gaps["compjax + Adam"] < gaps["plain Adam"]
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
