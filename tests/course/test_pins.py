import yaml
from packaging.requirements import Requirement

import course


def test_conda_takes_the_same_pins_from_pip():
    lines = (course.ROOT / "requirements.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if line and not line.startswith("#")]
    on_conda = {"python_version": "3.12", "sys_platform": "linux"}
    expected = {
        f"{pin.name}{pin.specifier}"
        for pin in pins
        if not pin.name.startswith("torch") and (not pin.marker or pin.marker.evaluate(on_conda))
    }
    dependencies = yaml.safe_load((course.ROOT / "environment.yml").read_text())["dependencies"]
    assert "python=3.12" in dependencies
    assert {line.partition(";")[0] for line in dependencies[-1]["pip"]} == expected | {"-e ."}
