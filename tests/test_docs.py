from support.command import ROOT, run


def test_the_support_page_is_current():
    assert (ROOT / "docs/support.md").read_text() == run("support").stdout, "onnx-resume support > docs/support.md"
