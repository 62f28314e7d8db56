from types import SimpleNamespace
from xml.etree import ElementTree

from agrikern.testing.junit import write_junit


def test_any_text_in_any_field_can_be_read_back(tmp_path):
    text = 'a\x1b\x00\udcff\uffff <&"> 花\n'
    outcome = SimpleNamespace(case=text, variant=text, detail=text, status="failed", seconds=1)
    write_junit([outcome], tmp_path / "results.xml")
    case = ElementTree.parse(tmp_path / "results.xml").find("testcase")
    fields = {case.get("classname"), case.get("name"), case.find("failure").get("message")}
    assert fields == {'a\\x1b\\x00\\udcff\\uffff <&"> 花\n'}
