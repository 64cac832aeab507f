"""A parity check as JUnit XML, for CI."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree import ElementTree as xml

from mdha._folders import check_overwritable, write_file
from mdha.errors import ParityError, brief

from .terminal import printable

if TYPE_CHECKING:
    from mdha.runtime.parity.report import Report

_NAME = "mdha parity"


@contextmanager
def writing_junit(file: Path | None, bundle: Path) -> Iterator[Callable[["Report"], None]]:
    """Writes the report that the block hands over, or what it fails with, so that no earlier pass is left standing."""
    if file is not None:
        check_overwritable(file, _is_ours, "a JUnit report")
    report, error, started = None, None, time.perf_counter()

    def keep(found: "Report") -> None:
        nonlocal report
        report = found

    try:
        yield keep
    except BaseException as caught:
        if isinstance(caught, ParityError) and caught.report:
            report = caught.report
        else:
            error = caught
        raise
    finally:
        if file is not None:
            write_file(file, _rendered(bundle.resolve().name, report, error, time.perf_counter() - started))


def _is_ours(file: Path) -> bool:
    with file.open("rb") as stream:
        return f'<testsuites name="{_NAME}"'.encode() in stream.read(512)


def _rendered(name: str, report: "Report | None", error: BaseException | None, seconds: float) -> bytes:
    def add(parent: xml.Element, tag: str, text: str | None = None, **attributes: object) -> xml.Element:
        element = xml.SubElement(parent, tag, {key: printable(str(value)) for key, value in attributes.items()})
        element.text = text and printable(text)
        return element

    root = xml.Element("testsuites", name=_NAME)
    suite = add(root, "testsuite", name=name)
    if report is not None:
        properties = add(suite, "properties")
        for key in ("fingerprint", "label", "precision", "reference"):
            if value := getattr(report, key):
                add(properties, "property", name=key, value=value)
        for x in report.measurements:
            place = x.backend + " (simulated)" * (report.backends.get(x.backend) == "simulated")
            case = add(
                suite, "testcase", classname=f"{name}.{place}", name=f"{x.case}: {x.metric} against {x.reference}"
            )
            if not x.passed:
                add(case, "failure", report.verdict(), message=f"{x.metric} {x}", type="ParityError")
            add(case, "system-out", str(x))
    if error is not None:
        case = add(suite, "testcase", classname=name, name="verify runs")
        add(case, "error", brief(error), message=brief(error), type=type(error).__name__)
    tags = {"tests": "testcase", "failures": "testcase/failure", "errors": "testcase/error"}
    for element in (root, suite):
        element.attrib |= {key: str(len(suite.findall(tag))) for key, tag in tags.items()} | {"time": f"{seconds:.3f}"}
    xml.indent(root)
    return bytes(xml.tostring(root, "utf-8", xml_declaration=True))
